"""Asks an OpenAI-compatible server for answers. It gets each prompt as token ids, so no template of its own applies."""

import asyncio
import os
import time
from collections.abc import Container, Generator, Sequence
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any
from urllib.parse import urlsplit

from tenacity import RetryCallState, Retrying, retry_if_exception_type, wait_exponential

from ulysft.data.sources.records import quote
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.generation.prompts import Answer, Decoding, Prompt, order_by_tokens
from ulysft.log import REMINDER_SECONDS, logger
from ulysft.pretrained.model_config import Pretrained
from ulysft.remote.retry import FIRST_PAUSE_SECONDS, OUTAGE_SECONDS
from ulysft.sampling.vllm_http import API_KEY_VARIABLE, Interrupted, Refused, VllmClient
from ulysft.units import format_duration

OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_MAX_PAUSE_SECONDS = 5.0
_FIRST_CONTACT_SECONDS = 10.0  # A URL that has never answered is likely a typing error.
_SEED_LIMIT = 2**31  # llama.cpp's seeds have 32 bits, and the highest stands for a random one.
_PROBE_TEXT = "The harbour master signed 12 logs."
# A server fills in whatever a request leaves out: vLLM from the model's generation_config.json, and llama.cpp with a
# top-k of 40 and a min-p of 0.05. Each ignores the other's parameters.
_NEUTRAL_PARAMETERS = {
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    # These are llama.cpp's. It uses only the samplers that are listed, and this is the order that Transformers has.
    "samplers": ["temperature", "top_p"],
    "mirostat": 0,
    "dynatemp_range": 0.0,
}


def key_variable_for(url: str) -> str:
    """Return the environment variable from which the server at `url` gets its API key.

    OPENAI_API_KEY often holds the key of a paid service. So it goes only to this machine, or to the server that
    OPENAI_BASE_URL says it is for.
    """
    server, openai_server = urlsplit(url), urlsplit(os.environ.get("OPENAI_BASE_URL", ""))
    is_local = server.hostname in ("localhost", "127.0.0.1", "::1")
    is_its_server = (server.scheme, server.netloc) == (openai_server.scheme, openai_server.netloc)
    if (is_local or is_its_server) and not os.environ.get(API_KEY_VARIABLE):
        return OPENAI_KEY_VARIABLE
    return API_KEY_VARIABLE


class Server:
    """The server at `url`. A request may take `timeout_seconds`, and is repeated during an outage."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        self._url = url
        self._timeout_seconds = timeout_seconds
        self._key_variable = key_variable_for(url)
        self._has_answered = False
        self._logged_at = -REMINDER_SECONDS
        self.name = self._make_client().name

    def find_model(self, pretrained: Pretrained, model_path: str) -> str:
        """Return the server's name for the model at `model_path`, or for the only model that it has."""
        hint = "Pass the server's name for the model as --served-model."
        try:
            listing = self.call("/v1/models").get("data")
        except Refused as error:
            raise UserError(error.problem, f"Check the URL in sampling.server. {hint}") from None
        entries = [entry for entry in listing if isinstance(entry, dict)] if isinstance(listing, list) else []
        names = [str(entry.get("id")) for entry in entries]
        for name, entry in zip(names, entries, strict=True):
            if not {name, entry.get("root")}.isdisjoint({model_path, os.path.abspath(model_path)}):
                return name
        if len(names) != 1:
            raise UserError(f"{self.name} has the models {quote(names, 400)}, and none is {model_path}.", hint)
        if pretrained.adapter and pretrained.name in (names[0], entries[0].get("root")):
            problem = f"{self.name} has only the base model {quote(names[0], 200)}, and not the adapter {model_path}."
            raise UserError(problem, "Serve the adapter, or its merged export.")
        return names[0]

    def require_tokenizer(self, model_name: str, vocabulary: Vocabulary) -> None:
        """Refuse a server that takes our token ids for other text. Not every server has the route that shows it."""
        token_ids = vocabulary.backend.encode(_PROBE_TEXT, add_special_tokens=False).ids
        with suppress(Refused):
            response = self.call("/detokenize", {"model": model_name, "tokens": token_ids})
            text = response.get("content", response.get("prompt"))  # The first is llama.cpp's, and the second vLLM's.
            if isinstance(text, str) and text.strip() != vocabulary.decode(token_ids).strip():
                raise UserError(
                    f"{self.name} has a different tokenizer than {vocabulary.tokenizer_name}. It reads our tokens for "
                    f"{quote(_PROBE_TEXT)} as {quote(text)}.",
                    "Set model.name to the Hugging Face form of the model that the server has.",
                )

    def call(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Get a route's JSON object, or post `body` to it. Any thread may call this."""
        failures: list[float] = []  # When each attempt failed. The time that a request itself took is no outage.

        def is_outage_too_long(state: RetryCallState) -> bool:
            failures.append(time.monotonic())
            longest_outage = OUTAGE_SECONDS if self._has_answered else _FIRST_CONTACT_SECONDS
            return failures[-1] - failures[0] >= min(longest_outage, self._timeout_seconds)

        retrying = Retrying(
            retry=retry_if_exception_type(Interrupted),
            stop=is_outage_too_long,
            wait=wait_exponential(FIRST_PAUSE_SECONDS, max=_MAX_PAUSE_SECONDS),
            before_sleep=self._log_outage,
            reraise=True,
        )
        try:
            return retrying(lambda: asyncio.run(self._call_once(path, body)))
        except Interrupted as error:
            problem = f"{self.name} has been unavailable for {format_duration(failures[-1] - failures[0])}. {error}"
            raise UserError(problem, "Check that it is running, and that sampling.server is its URL.") from None
        except TimeoutError:
            problem = f"{self.name} has not answered a request within {format_duration(self._timeout_seconds)}."
            raise UserError(problem, "If it is only busy, lower --concurrency, or raise train.timeout.") from None

    async def _call_once(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        async with self._make_client() as client, asyncio.timeout(self._timeout_seconds):
            response = await (client.get(path) if body is None else client.post(path, body))
        self._has_answered = True
        return response

    def _make_client(self) -> VllmClient:
        return VllmClient(self._url, "server", self._key_variable)

    def _log_outage(self, state: RetryCallState) -> None:
        if state.outcome and time.monotonic() - self._logged_at >= REMINDER_SECONDS:
            self._logged_at = time.monotonic()
            logger.info(f"{self.name} is not ready. {state.outcome.exception()} Retrying.")


class ServerDecoder:
    """Has a server answer the prompts, with up to `concurrency` requests at a time. Each sample is one request."""

    def __init__(
        self,
        server: Server,
        model_name: str,
        pretrained: Pretrained,
        vocabulary: Vocabulary,
        decoding: Decoding,
        concurrency: int,
    ) -> None:
        self.prompt_tokens_read = 0
        self._server = server
        self._max_positions = pretrained.max_positions
        self._vocabulary = vocabulary
        self._decoding = decoding
        self._concurrency = concurrency
        added_tokens = vocabulary.backend.get_added_tokens_decoder()
        self._stop_texts = [added_tokens[stop].content for stop in decoding.stop_ids if stop in added_tokens]
        self._parameters = _NEUTRAL_PARAMETERS | {
            "model": model_name,
            "temperature": decoding.sampling.temperature if decoding.sampling else 0.0,
            "top_p": decoding.sampling.top_p if decoding.sampling else 1.0,
            "stop_token_ids": decoding.stop_ids,
            # llama.cpp knows stop tokens only by their text, and writes a special token's text only if it is listed.
            "stop": self._stop_texts,
            "preserved_tokens": [token.content for token in added_tokens.values() if token.special],
        }

    def answers(self, prompts: Sequence[Prompt], done: Container[int]) -> Generator[tuple[int, list[Answer]]]:
        """Yield the index and the samples of each prompt that is not `done`, as soon as they have all arrived."""
        samples = range(self._decoding.samples)
        # In this order, the server's own prefix cache has a document when its next question comes.
        requests = [(index, sample) for index in order_by_tokens(prompts) if index not in done for sample in samples]

        def ask(request: tuple[int, int]) -> tuple[tuple[int, int], tuple[Answer, int]]:
            return request, self._complete(prompts[request[0]], self._decoding.seed_of_sample(*request))

        arrived: dict[int, dict[int, Answer]] = {}
        with ThreadPool(self._concurrency) as pool:  # Unlike an executor's, its threads do not delay a Ctrl-C.
            for (index, sample), (answer, tokens_read) in pool.imap_unordered(ask, requests):
                self.prompt_tokens_read += tokens_read
                arrived.setdefault(index, {})[sample] = answer
                if len(arrived[index]) == len(samples):
                    answers = arrived.pop(index)
                    yield index, [answers[sample] for sample in samples]

    def _complete(self, prompt: Prompt, seed: int) -> tuple[Answer, int]:
        """Return one answer, and how many of the prompt's tokens the server did not have in its cache."""
        max_tokens = min(self._decoding.max_new_tokens, self._max_positions - prompt.length)
        body = self._parameters | {"prompt": prompt.ids.tolist(), "max_tokens": max_tokens, "seed": seed % _SEED_LIMIT}
        try:
            response = self._server.call("/v1/completions", body)
        except Refused as error:
            hint = (
                f"The server must take prompts as token ids, and have room for {prompt.length + max_tokens:,} tokens "
                "in each of its concurrent requests (see --concurrency)."
            )
            raise UserError(f"{prompt.source}: {error.problem}", hint) from None
        match response:
            case {"choices": [{"text": str(text), "finish_reason": "stop" | "length" as reason}]}:
                pass
            case _:
                problem = f"{prompt.source}: {self._server.name} gave no finished completion: {quote(response, 300)}"
                raise UserError(problem, "The server's log may say more.")

        usage = response.get("usage") or {}
        if usage.get("prompt_tokens", prompt.length) != prompt.length:
            raise UserError(
                f"{prompt.source}: {self._server.name} read {usage['prompt_tokens']} tokens, but the prompt has "
                f"{prompt.length:,}. The model would not see the prompt as it does in training.",
                "Give the server a context that is long enough, and have it neither shorten prompts nor add to them.",
            )
        cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        return self._answer(prompt, text, stopped=reason == "stop"), prompt.length - cached_tokens

    def _answer(self, prompt: Prompt, text: str, *, stopped: bool) -> Answer:
        """The API returns only text, so the answer's token ids are those that the tokenizer gives that text."""
        token_ids = self._vocabulary.backend.encode(text, add_special_tokens=False).ids
        stop_ids = self._decoding.stop_ids
        if stopped:
            token_ids += [prompt.last_token] if prompt.last_token in stop_ids else stop_ids[:1]
        return Answer(token_ids, text, stopped)
