"""A simulation of `vllm serve`, which samples with Transformers and PEFT. Nothing that it shows is a result of vLLM.

Its routes, validation, errors and defaults follow the source of vLLM 0.36.0. In a test:

    with SimulatedVllm(model_folder) as server:
        train(f"sampling.server={server.url}")

As a program, it takes vLLM's own flags and environment variables, and has vLLM's defaults:

    python -m tests.support.simulated_vllm serve MODEL --port 8000 --enable-lora
"""

import argparse
import contextlib
import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any, NamedTuple

import peft
import tokenizers
import torch
import transformers

_DEVELOPMENT_ROUTES = ("/pause", "/resume", "/collective_rpc", "/update_weight_version", "/weight_info")
_ADAPTER_ROUTES = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_ERROR_TYPES = {400: "BadRequestError", 404: "NotFoundError", 500: "InternalServerError", 503: "Service Unavailable"}
_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Transformers changes global state while it loads a model, so only one thread at a time may use any engine.
_ENGINE_LOCK = threading.RLock()


@dataclass(frozen=True)
class Flags:
    """How the server was started. Unlike vLLM's, these defaults suit a run with an adapter or with full weights."""

    enable_lora: bool = True
    max_lora_rank: int = 64
    max_model_len: int | None = None
    logprobs_mode: str = "processed_logprobs"
    served_model_name: str | None = None
    max_new_tokens: int | None = None  # As in --override-generation-config.
    runtime_lora_updating: bool = True  # VLLM_ALLOW_RUNTIME_LORA_UPDATING
    dev_mode: bool = True  # VLLM_SERVER_DEV_MODE
    api_key: str | None = None  # VLLM_API_KEY


class Call(NamedTuple):
    path: str  # Without the query.
    body: Any
    authorization: str | None


class HttpError(Exception):
    def __init__(self, status: int, message: str) -> None:
        self.status = status
        self.body = {"error": {"message": message, "type": _ERROR_TYPES[status], "param": None, "code": status}}


class Engine:
    """Everything that a server forgets when it restarts. It has a method for each route."""

    def __init__(self, source: str, flags: Flags) -> None:
        self.source = source
        self.flags = flags
        self.name = flags.served_model_name or source
        self.weights_folder = source
        self.model = _load_model(source)
        self.generation_config = self.model.generation_config
        tokenizer_file = Path(source, "tokenizer.json")
        self.tokenizer = tokenizers.Tokenizer.from_file(str(tokenizer_file)) if tokenizer_file.exists() else None
        self.max_model_len = flags.max_model_len or self.model.config.get_text_config().max_position_embeddings
        self.adapters: dict[str, Any] = {}
        self.weight_version = "default"
        self.is_paused = False
        self.is_dead = False  # The engine has crashed, and the HTTP server has not exited yet.

    def answer(self, method: str, call: Call) -> tuple[int, Any]:
        routes = {
            "GET /health": lambda body: None,
            "GET /v1/models": self.list_models,
            "POST /v1/completions": self.complete,
            "POST /detokenize": lambda body: {"prompt": self._decode(body["tokens"])},
            "POST /v1/load_lora_adapter": self.load_adapter,
            "POST /v1/unload_lora_adapter": self.unload_adapter,
            "POST /pause": self.pause,
            "POST /resume": self.resume,
            "POST /collective_rpc": self.collective_rpc,
            "POST /update_weight_version": self.update_weight_version,
            "GET /weight_info": lambda body: {"weight_version": self.weight_version},
        }
        key = self.flags.api_key
        if key and call.path.startswith("/v1") and call.authorization != f"Bearer {key}":  # Other routes are open.
            return 401, {"error": "Unauthorized"}
        route = routes.get(f"{method} {call.path}")
        lacks_dev_mode = call.path in _DEVELOPMENT_ROUTES and not self.flags.dev_mode
        lacks_updating = call.path in _ADAPTER_ROUTES and not self.flags.runtime_lora_updating
        if route is None or lacks_dev_mode or lacks_updating:
            return 404, {"detail": "Not Found"}
        if self.is_dead and call.path == "/health":
            return 503, None
        try:
            if self.is_dead and call.path != "/v1/models":
                raise HttpError(500, "EngineCore encountered an issue.")
            with _ENGINE_LOCK if method == "POST" else contextlib.nullcontext():
                return 200, route(call.body)
        except HttpError as error:
            return error.status, error.body

    def list_models(self, body: None) -> dict:
        base = {"id": self.name, "root": self.source, "parent": None, "max_model_len": self.max_model_len}
        adapters = [{"id": name, "parent": self.name, "max_model_len": None} for name in list(self.adapters)]
        return {"object": "list", "data": [base, *adapters]}

    def load_adapter(self, body: dict) -> str:
        name, folder = body["lora_name"], body["lora_path"]
        if name in self.adapters:
            raise HttpError(400, f"The lora adapter '{name}' has already been loaded.")
        if not self.flags.enable_lora:
            raise HttpError(500, "Call to add_lora method failed: LoRA is not enabled.")
        if not Path(folder, "adapter_config.json").is_file():
            raise HttpError(404, f"Loading lora {name} failed: No adapter found for {folder}")
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        if config["r"] > self.flags.max_lora_rank:
            raise HttpError(500, f"LoRA rank {config['r']} is greater than max_lora_rank {self.flags.max_lora_rank}.")
        if config.get("modules_to_save") or config.get("trainable_token_indices"):
            raise HttpError(500, "vLLM only supports modules_to_save being None.")
        self.adapters[name] = peft.PeftModel.from_pretrained(_load_model(self.weights_folder), folder).eval()
        return f"Success: LoRA adapter '{name}' added successfully."

    def unload_adapter(self, body: dict) -> str:
        name = body["lora_name"]
        if self.adapters.pop(name, None) is None:
            raise HttpError(404, f"The lora adapter '{name}' cannot be found.")
        return f"Success: LoRA adapter '{name}' removed successfully."

    def pause(self, body: None) -> dict:
        self.is_paused = True
        return {"status": "paused"}

    def resume(self, body: None) -> dict:
        self.is_paused = False
        return {"status": "resumed"}

    def update_weight_version(self, body: dict) -> dict:
        self.weight_version = body["new_version"]
        return {"success": True, "new_version": self.weight_version}

    def collective_rpc(self, body: dict) -> dict:
        """Reload the weights. As in vLLM, the config stays that of the model which the server was started with."""
        if body["method"] != "reload_weights":
            raise HttpError(500, f"Method {body['method']!r} is not implemented.")
        folder = body["kwargs"]["weights_path"]
        try:
            self.model.load_state_dict(_load_model(folder).state_dict(), strict=False)
        except (OSError, RuntimeError, ValueError) as error:
            raise HttpError(500, f"Call to collective_rpc method failed: {error}") from None
        self.weights_folder = folder
        return {"results": [None]}

    def complete(self, body: dict) -> dict:
        model = self.model if body["model"] == self.name else self.adapters.get(body["model"])
        if model is None:
            raise HttpError(404, f"The model `{body['model']}` does not exist.")
        if self.is_paused:
            raise HttpError(503, "Generation is paused.")
        sampling = {}
        for name, neutral in _NEUTRAL_SAMPLING.items():
            candidates = (body.get(name), getattr(self.generation_config, name, None), neutral)
            sampling[name] = next(value for value in candidates if value is not None)
        self._validate(body, sampling)
        choices = [self._sample_choice(model, body, sampling, index) for index in range(body.get("n", 1))]
        usage = {"prompt_tokens": len(body["prompt"])}
        return {"object": "text_completion", "model": body["model"], "choices": choices, "usage": usage}

    def _decode(self, token_ids: list[int], skip_special_tokens: bool = False) -> str:
        return self.tokenizer.decode(token_ids, skip_special_tokens) if self.tokenizer else ""

    def _validate(self, body: dict, sampling: dict) -> None:
        prompt = body["prompt"]
        if not prompt or max(prompt) >= self.model.get_input_embeddings().num_embeddings:
            raise HttpError(400, "The prompt is empty, or has a token id that is out of vocabulary.")
        if len(prompt) + body.get("max_tokens", 16) > self.max_model_len:
            raise HttpError(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        if body.get("max_tokens", 16) < 1 or sampling["temperature"] > 2:
            raise HttpError(400, "max_tokens must be at least 1, and temperature must be in [0, 2].")
        if body.get("seed", 0) + body.get("n", 1) > 2**63:
            raise HttpError(400, "The seed does not fit in 64 bits.")

    @torch.no_grad()
    def _sample_choice(self, model: Any, body: dict, sampling: dict, index: int) -> dict:
        generator = torch.Generator()
        if "seed" in body:
            generator.manual_seed(body["seed"] + index)
        else:
            generator.seed()
        stop_token_ids = set(body.get("stop_token_ids", []))
        if not body.get("ignore_eos"):
            eos = self.generation_config.eos_token_id
            stop_token_ids.update(eos if isinstance(eos, list) else [eos])
        max_tokens = min(body.get("max_tokens", 16), self.flags.max_new_tokens or self.max_model_len)

        token_ids = list(body["prompt"])
        logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": []}
        finish_reason = "length"
        for _ in range(max_tokens):
            inputs = torch.tensor([token_ids])
            raw = model(input_ids=inputs, use_cache=False).logits[:, -1].float()
            processed = _logits_processors(sampling)(inputs, raw.clone())
            token_id = torch.multinomial(processed.softmax(-1), 1, generator=generator).item()
            if sampling["temperature"] == 0:
                token_id = processed.argmax().item()
            token_ids.append(token_id)

            values = (processed if self.flags.logprobs_mode.startswith("processed") else raw)[0]
            if self.flags.logprobs_mode.endswith("logprobs"):
                values = values.log_softmax(-1)
            values = values.clamp(min=-9999.0)
            # The model may have no tokenizer, so the text of any token is a placeholder.
            prefix = "token_id:" if body.get("return_tokens_as_token_ids") else "text of "
            top_ids = [token_id, *values.topk(body.get("logprobs") or 0).indices.tolist()]
            logprobs["tokens"].append(f"{prefix}{token_id}")
            logprobs["token_logprobs"].append(values[token_id].item())
            logprobs["top_logprobs"].append({f"{prefix}{top_id}": values[top_id].item() for top_id in top_ids})
            if token_id in stop_token_ids:
                finish_reason = "stop"
                break
        wants_logprobs = body.get("logprobs") is not None
        skips_special = body.get("skip_special_tokens", True)
        whole_text = self._decode(token_ids[:-1] if finish_reason == "stop" else token_ids, skips_special)
        return {
            "index": index,
            "text": whole_text.removeprefix(self._decode(body["prompt"], skips_special)),
            "logprobs": logprobs if wants_logprobs else None,
            "finish_reason": finish_reason,
        }


def _load_model(folder: str) -> Any:
    with _ENGINE_LOCK:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def _logits_processors(sampling: dict) -> Any:
    processors = transformers.LogitsProcessorList()
    processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(sampling["repetition_penalty"])))
    processors.append(transformers.TemperatureLogitsWarper(float(sampling["temperature"] or 1)))
    if sampling["min_p"]:
        processors.append(transformers.MinPLogitsWarper(sampling["min_p"]))
    if sampling["top_k"] > 0:
        processors.append(transformers.TopKLogitsWarper(sampling["top_k"]))
    if sampling["top_p"] < 1:
        processors.append(transformers.TopPLogitsWarper(sampling["top_p"]))
    return processors


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.path.partition("?")[0], json.loads(content or "null"), self.headers.get("Authorization"))
        answer = self.server.simulation.handle(self.command, call)
        if answer is None:
            return  # This closes the connection without a response, as a server that dies does.
        status, body = answer
        content = b"" if body is None else (body if isinstance(body, str) else json.dumps(body)).encode()
        with contextlib.suppress(ConnectionError):  # The client may have given up.
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    do_POST = do_GET

    def log_message(self, *arguments: Any) -> None:
        pass


class _Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int] | str, simulation: "SimulatedVllm") -> None:
        self.address_family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
        self.simulation = simulation
        super().__init__(address, _Handler)


class SimulatedVllm:
    """A server in a thread of this process. `flags` are the fields of `Flags`.

    It has no prefix cache, and it finishes one request before it starts the next.
    """

    def __init__(self, model: str | Path, *, address: tuple[str, int] | str = ("127.0.0.1", 0), **flags: Any) -> None:
        self.model = str(model)
        self.flags = Flags(**flags)
        self.calls: list[Call] = []  # This record lasts through restarts.
        # These are called in the request's thread. If one restarts the server, `before_call` lets the new server
        # answer the request, and `after_call` loses the answer.
        self.before_call: Callable[[Call], None] = lambda call: None
        self.after_call: Callable[[Call], None] = lambda call: None
        self.engine: Engine | None = None
        self._address = address
        self._listener: _Listener | None = None

    def __enter__(self) -> "SimulatedVllm":
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._address[1]}"

    def start(self) -> None:
        self.engine = Engine(self.model, self.flags)
        self._listener = _Listener(self._address, self)
        self._address = self._listener.server_address
        threading.Thread(target=self._listener.serve_forever, args=[0.01], daemon=True).start()

    def stop(self) -> None:
        """Refuse new connections, and leave the requests that are running without an answer."""
        listener, self._listener, self.engine = self._listener, None, None
        if listener is not None:
            listener.shutdown()
            listener.server_close()

    def restart(self, **changed_flags: Any) -> None:
        """Come back at the same URL with the original weights and no adapters. The server may be running or stopped."""
        self.stop()
        self.flags = replace(self.flags, **changed_flags)
        self.start()

    def bodies(self, path: str) -> list[Any]:
        """Return the bodies of the calls to a route so far."""
        return [call.body for call in self.calls if call.path == path]

    def handle(self, method: str, call: Call) -> tuple[int, Any] | None:
        self.calls.append(call)
        self.before_call(call)
        engine = self.engine
        if engine is None:
            return None
        answer = engine.answer(method, call)
        self.after_call(call)
        return answer if engine is self.engine else None


def main() -> None:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("command", choices=["serve"])
    add("model")
    add("--port", type=int, default=8000)
    add("--uds")
    add("--enable-lora", action="store_true")
    add("--max-lora-rank", type=int, default=16, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512])
    add("--max-model-len", type=lambda text: None if text == "auto" else int(text))
    add("--logprobs-mode", default="raw_logprobs")
    add("--served-model-name")
    add("--tensor-parallel-size", type=int)  # This has no effect.
    args = parser.parse_args()
    server = SimulatedVllm(
        args.model,
        address=args.uds or ("127.0.0.1", args.port),
        enable_lora=args.enable_lora,
        max_lora_rank=args.max_lora_rank,
        max_model_len=args.max_model_len,
        logprobs_mode=args.logprobs_mode,
        served_model_name=args.served_model_name,
        runtime_lora_updating=os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").lower() in ("1", "true"),
        dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1",
        api_key=os.environ.get("VLLM_API_KEY"),
    )
    with server:
        print(f"The simulated vLLM server is ready, as process {os.getpid()}.", flush=True)
        threading.Event().wait()


if __name__ == "__main__":
    main()
