"""Asks vLLM's /v1/completions for token ids and their log-probabilities, and checks what comes back."""

import math
from collections.abc import Sequence
from typing import Any

from ulysft.config.task_settings import SamplingSettings
from ulysft.errors import UserError
from ulysft.sampling.base import Completion, Request
from ulysft.sampling.vllm_http import Interrupted, Refused, VllmClient
from ulysft.sampling.vllm_policies import ServedPolicy

# vLLM silently raises a lower temperature to the first of these, and refuses one above the second.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0
# vLLM seeds a request's completions with seed, seed + 1 and so on, all of which must fit in a signed 64-bit integer.
_SEED_LIMIT = 2**62
_MASKED = -9999.0  # This is how vLLM writes a log-probability of minus infinity.
# The most likely token has a probability of at least 1 / vocabulary size, and no vocabulary has 3 million tokens.
_MIN_TOP_LOG_PROB = -15.0
_RAW, _PROCESSED = "raw_logprobs", "processed_logprobs"
# vLLM takes whatever a request leaves out from the model's generation_config.json, so all of these are always sent.
_NEUTRAL_PARAMETERS = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "watermarking": False,
    "ignore_eos": True,  # Only the request's own `stop_token_ids` end a completion.
}


def logprobs_modes(settings: SamplingSettings) -> list[str]:
    """Return the values of vLLM's --logprobs-mode that suit these settings, with the best one first.

    Raw log-probabilities ignore the temperature. Processed ones include it, but are also renormalized after top-p.
    """
    if not _MIN_TEMPERATURE <= settings.temperature <= _MAX_TEMPERATURE:
        raise UserError(
            f"sampling.temperature is {settings.temperature:g}, which vLLM does not support.",
            f"Set it to a value from {_MIN_TEMPERATURE:g} to {_MAX_TEMPERATURE:g}.",
        )
    if settings.temperature != 1 and settings.top_p < 1:
        raise UserError(
            f"With sampling.temperature={settings.temperature:g} and sampling.top_p={settings.top_p:g}, vLLM cannot "
            "return the log-probabilities that training needs, so the probability ratios would be wrong.",
            "Set one of the two to 1, or sample without sampling.server.",
        )
    if settings.temperature != 1:
        return [_PROCESSED]
    return [_RAW] if settings.top_p < 1 else [_PROCESSED, _RAW]


class CompletionsApi:
    """Turns the run's settings into requests. Whatever it returns is confirmed to come from the given policy."""

    def __init__(self, client: VllmClient, settings: SamplingSettings, stop_token_ids: Sequence[int]) -> None:
        self._client = client
        self._settings = settings
        self._stop_token_ids = [int(token_id) for token_id in stop_token_ids]
        self._logprobs_modes = logprobs_modes(settings)

    async def complete(self, policy: ServedPolicy, request: Request, count: int) -> list[Completion]:
        """Return `count` completions of one prompt, which is sent only once."""
        choices = await self._post(
            policy,
            prompt=[int(token_id) for token_id in request.prompt_ids],
            n=count,
            seed=int(request.seed) % _SEED_LIMIT,
            max_tokens=request.max_new_tokens,
            temperature=self._settings.temperature,
            top_p=self._settings.top_p,
            stop_token_ids=self._stop_token_ids,
            logprobs=0,  # This asks for the sampled token's only.
        )
        return [self._read_completion(choice, request) for choice in choices]

    def require_room(self, policy: ServedPolicy, requests: Sequence[Request]) -> None:
        """Refuse requests that are too long for the server, before it has spent time on the others."""
        longest = max(requests, key=lambda request: len(request.prompt_ids) + request.max_new_tokens)
        length = len(longest.prompt_ids) + longest.max_new_tokens
        if length > policy.served.max_model_len:
            raise UserError(
                f"{self._client.name} holds at most {policy.served.max_model_len:,} tokens in a sequence, but a prompt "
                f"of {len(longest.prompt_ids):,} tokens needs room for {longest.max_new_tokens:,} more.",
                f"Start the server with --max-model-len {length} or more, or lower sampling.max_new_tokens.",
            )

    async def require_right_log_probs(self, policy: ServedPolicy) -> None:
        """Refuse a server whose --logprobs-mode does not suit the settings.

        Only a development route shows that flag, so this samples one token with top_k=1 and looks at the top five.
        """
        (choice,) = await self._post(policy, prompt=[0], n=1, max_tokens=1, top_k=1, logprobs=5)
        mode = _infer_logprobs_mode(list(choice["logprobs"]["top_logprobs"][0].values()))
        if mode not in self._logprobs_modes:
            raise UserError(
                f"{self._client.name} returns {mode}, which are not the log-probabilities that training needs with "
                f"sampling.temperature={self._settings.temperature:g} and sampling.top_p={self._settings.top_p:g}.",
                f"Start the server with `--logprobs-mode {self._logprobs_modes[0]}`.",
            )

    async def _post(self, policy: ServedPolicy, **parameters: Any) -> list[dict[str, Any]]:
        body = {
            "model": policy.model_name,
            # The prefix cache shares keys and values only between requests with the same salt.
            "cache_salt": policy.label,
            # `return_token_ids` would also work, but it repeats the prompt with each of the completions.
            "return_tokens_as_token_ids": True,
            **_NEUTRAL_PARAMETERS,
            **parameters,
        }
        try:
            response = await self._client.post("/v1/completions", body)
        except Refused:
            await policy.confirm()  # If a restart has caused the error, this raises `Interrupted` in its place.
            raise
        await policy.confirm()
        choices = sorted(response["choices"], key=lambda choice: choice["index"])
        for choice in choices:
            if choice["finish_reason"] not in ("stop", "length"):
                raise Interrupted(f"It ended a completion with the reason {choice['finish_reason']!r}.")
        return choices

    def _read_completion(self, choice: dict[str, Any], request: Request) -> Completion:
        token_ids = [int(token.removeprefix("token_id:")) for token in choice["logprobs"]["tokens"]]
        has_stopped = bool(token_ids) and token_ids[-1] in self._stop_token_ids
        if not has_stopped and len(token_ids) != request.max_new_tokens:
            raise UserError(
                f"{self._client.name} ended a completion after {len(token_ids):,} of {request.max_new_tokens:,} "
                "tokens, without a stop token.",
                "Start the server with `--generation-config vllm`, and without --override-generation-config.",
            )
        log_probs = choice["logprobs"]["token_logprobs"]
        if not all(log_prob is not None and math.isfinite(log_prob) for log_prob in log_probs):
            raise UserError(
                f"{self._client.name} returned a log-probability that is not a finite number.",
                "Check whether training has diverged, and that the server's --dtype is not float16.",
            )
        return Completion(token_ids, log_probs)


def _infer_logprobs_mode(top_values: list[float]) -> str:
    """Tell vLLM's modes apart by the values that they give for the most likely tokens under top_k=1."""
    highest = max(top_values)
    if not _MIN_TOP_LOG_PROB <= highest <= 1e-3:
        return "logits"
    total_probability = sum(map(math.exp, top_values))
    if min(top_values) <= _MASKED:  # The values were taken after top-k, so the tokens that are left sum to 1.
        return _PROCESSED if math.isclose(total_probability, 1, abs_tol=1e-2) else "logits"
    return _RAW if total_probability < 1.01 else "logits"
