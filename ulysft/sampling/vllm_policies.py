"""Loads a policy into a stock vLLM server, in a way that lets us prove later that the server still has it.

Every load gets a random label, which is given to the server exactly once. A server that restarts forgets the label.
So if the server knows the label when it has sampled, it has had the policy ever since the load.
"""

import hashlib
import json
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from ulysft.errors import UserError
from ulysft.pretrained.adapter import BASE_MODEL_KEY, SavedAdapter
from ulysft.remote import hub
from ulysft.sampling.base import Policy
from ulysft.sampling.vllm_http import Interrupted, Refused, VllmClient

# vLLM's --max-lora-rank takes only these values.
_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# This is the weight version of a server that has just started.
_ORIGINAL_WEIGHTS = "default"
# Reloading replaces the weights but not the config, so the server's model must agree with the policy on these.
_ARCHITECTURE_KEYS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size"),
    *("num_attention_heads", "num_key_value_heads"),
)
_SHARED_FOLDER_HINT = "The server must be able to read the run's output_dir, under the same path as the trainer."


def max_lora_rank(rank: int) -> int:
    """Return the smallest value of vLLM's --max-lora-rank that holds an adapter of this rank."""
    if rank > _LORA_RANKS[-1]:
        problem = f"The adapter has rank {rank}, but vLLM serves only ranks up to {_LORA_RANKS[-1]}."
        raise UserError(problem, "Lower lora.r.")
    return min(allowed for allowed in _LORA_RANKS if allowed >= rank)


def require_plain_adapter(saved_modules: list[str], trains_token_embeddings: bool) -> None:
    """Refuse an adapter that holds more than LoRA's two matrices for each module, since vLLM cannot load one."""
    if saved_modules or trains_token_embeddings:
        setting = "lora.modules_to_save" if saved_modules else "model.add_tokens or a stop token that the model lacks"
        raise UserError(
            f"vLLM cannot load an adapter that was trained with {setting}.",
            f"Train without {setting}, or train the full model, or sample without a server.",
        )


@dataclass(frozen=True)
class ServedModel:
    """What /v1/models says about the server."""

    source: str  # The folder or Hub id that the server was started with.
    names: list[str]  # The names under which it serves that model.
    max_model_len: int
    adapter_names: list[str]

    @classmethod
    async def fetch(cls, client: VllmClient) -> "ServedModel":
        try:
            entries = (await client.get("/v1/models"))["data"]
            models = [entry for entry in entries if not entry.get("parent")]
            adapter_names = [entry["id"] for entry in entries if entry.get("parent")]
            return cls(models[0]["root"], [model["id"] for model in models], models[0]["max_model_len"], adapter_names)
        except (Refused, LookupError, TypeError):
            problem = f"{client.name} does not list its model at /v1/models as vLLM does."
            raise UserError(problem, "Check that sampling.server is the URL of a vLLM server.") from None

    def is_named(self, name: str) -> bool:
        """Whether `name` is this model's Hub id, its folder, or a name that it is served under."""
        if name in (self.source, *self.names):
            return True
        # Without a network, vLLM replaces a Hub id with the model's folder in the Hub's cache.
        if f"models--{name.replace('/', '--')}" in Path(self.source).parts:
            return True
        return Path(name).resolve() == Path(self.source).resolve()


class ServedPolicy(ABC):
    """One load of a policy into the server. After any interruption, the policy needs a new instance."""

    def __init__(self, client: VllmClient, policy: Policy, served: ServedModel) -> None:
        self._client = client
        self._folder = policy.folder
        self.served = served
        # All labels of one run begin alike, so that it can recognize what its earlier processes have left behind.
        run_hash = hashlib.sha256(bytes(policy.folder.parent)).hexdigest()[:12]
        self._label_prefix = f"ulysft-{run_hash}-"
        self.label = f"{self._label_prefix}step-{policy.step}-{secrets.token_hex(8)}"

    @property
    @abstractmethod
    def model_name(self) -> str:
        """The `model` of a request for completions."""

    @abstractmethod
    async def load(self) -> None:
        """Give the policy to the server, or raise a `UserError` that says how the server must be started."""

    @abstractmethod
    async def confirm(self) -> None:
        """Raise `Interrupted` unless the server has had this policy for the whole time since `load`."""

    @abstractmethod
    async def unload(self) -> None:
        """Remove from the server whatever can be removed."""


class ServedAdapter(ServedPolicy):
    """A LoRA adapter, whose name is the label. The server refuses a request for a name that it does not know."""

    @property
    def model_name(self) -> str:
        return self.label

    async def load(self) -> None:
        adapter = SavedAdapter.read(str(self._folder), {})
        require_plain_adapter(adapter.saved_modules, bool(adapter.trained_token_ids()))
        self._require_base_model(adapter)
        await self._require_original_weights()
        body = {
            "lora_name": self.label,
            "lora_path": str(self._folder),
            "is_3d_lora_weight": bool(adapter.peft_config.get("target_parameters")),  # PEFT stacks the experts.
        }
        try:
            await self._client.command("/v1/load_lora_adapter", body)
        except Refused as error:
            raise UserError(error.problem, _adapter_hint(error, adapter)) from None
        for name in self.served.adapter_names:
            if name.startswith(self._label_prefix):
                await self._unload(name)

    async def confirm(self) -> None:
        served = await ServedModel.fetch(self._client)
        if self.label not in served.adapter_names:
            raise Interrupted("It no longer has the adapter, so it has probably restarted.")

    async def unload(self) -> None:
        await self._unload(self.label)

    async def _unload(self, name: str) -> None:
        try:
            await self._client.command("/v1/unload_lora_adapter", {"lora_name": name})
        except Refused as error:
            if error.http_status != HTTPStatus.NOT_FOUND:  # A server that has restarted has dropped it already.
                raise

    def _require_base_model(self, adapter: SavedAdapter) -> None:
        base_model = adapter.peft_config.get(BASE_MODEL_KEY)
        linked_base = adapter.export_record.get("linked_base")
        if not base_model or self.served.is_named(base_model) or (linked_base and self.served.is_named(linked_base)):
            return
        raise UserError(
            f"{self._client.name} serves {self.served.source}, but the adapter is trained on {base_model}.",
            f"Start it with `vllm serve {base_model}`. If it has a copy of that model, add "
            f"`--served-model-name {base_model}` instead.",
        )

    async def _require_original_weights(self) -> None:
        try:
            version = await _weight_version(self._client)
        except Refused:  # Without the development routes, nothing can have replaced the weights.
            return
        if version != _ORIGINAL_WEIGHTS:
            raise UserError(
                f"{self._client.name} no longer has the weights of {self.served.source}, because a run has replaced "
                f"them with {version}.",
                "Restart the server.",
            )


class ServedWeights(ServedPolicy):
    """A full model, which replaces the server's weights. The label is the server's weight version."""

    @property
    def model_name(self) -> str:
        return self.served.names[0]

    async def load(self) -> None:
        self._require_same_architecture()
        try:
            # Pausing aborts the requests that are still running, and empties the prefix cache.
            await self._client.command("/pause?mode=abort")
            # The label comes first. If it came last, a restart between the two calls would label the original weights.
            await self._client.command("/update_weight_version", {"new_version": self.label})
        except Refused as error:
            hint = (
                "To reload full weights, start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1 in its environment. "
                "If this server is for adapters, leave it as it is, and set sampling.server=null for the full model."
            )
            raise UserError(error.problem, hint) from None
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
            await self._client.command("/collective_rpc", reload)
        except Refused as error:
            hint = f"{_SHARED_FOLDER_HINT} It must also have been started with a model of the same architecture."
            raise UserError(error.problem, hint) from None
        await self._client.command("/resume")

    async def confirm(self) -> None:
        try:
            version = await _weight_version(self._client)
        except Refused as error:  # It has restarted with other flags, which the next load reports.
            raise Interrupted(error.problem) from None
        if version == _ORIGINAL_WEIGHTS:
            raise Interrupted("It has its original weights again, so it has restarted.")
        if version != self.label:
            raise UserError(
                f"{self._client.name} was given the weights {version} while this run was using it.",
                "Start a separate server for each run that trains full weights.",
            )

    async def unload(self) -> None:
        """The server keeps the weights until it restarts or gets others."""

    def _require_same_architecture(self) -> None:
        served_config = _local_text_config(self.served.source)
        policy_config = _local_text_config(str(self._folder))
        for key in _ARCHITECTURE_KEYS:
            served_value, policy_value = served_config.get(key), policy_config.get(key)
            if None not in (served_value, policy_value) and served_value != policy_value:
                raise UserError(
                    f"{self._client.name} serves {self.served.source}, which has {key}={served_value}, but the "
                    f"trained model has {key}={policy_value}.",
                    f"Start the server with the model that the run trains, such as a copy of {self._folder}.",
                )


async def _weight_version(client: VllmClient) -> str | None:
    return (await client.get("/weight_info")).get("weight_version")


def _adapter_hint(error: Refused, adapter: SavedAdapter) -> str:
    """Say how to fix an adapter that did not load. vLLM's errors differ only in their text."""
    if error.http_status == HTTPStatus.NOT_FOUND and error.message == "Not Found":  # The route itself is missing.
        return "Start the server with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 in its environment."
    if "enable-mixed-moe-lora-format" in error.message:
        return "Start the server with --enable-mixed-moe-lora-format."
    if error.http_status == HTTPStatus.NOT_FOUND or "No such file" in error.message:
        return _SHARED_FOLDER_HINT
    rank = max_lora_rank(adapter.peft_config["r"])
    return f"Check that the server was started with `--enable-lora --max-lora-rank {rank}`."


def _local_text_config(name: str) -> dict[str, Any]:
    """Return the language model's part of a config.json, or an empty dict if this node does not have that file."""
    try:
        path = hub.model_file(name, "config.json", cached_only=True)
        config = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError):
        return {}
    return config.get("text_config") or config
