"""What every sampler provides. Token ids go in and come out, since tokenizing a sample's text can give other ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol


class Policy(NamedTuple):
    """One version of the model, as a complete Hugging Face folder that does not change while it is in use."""

    step: int  # The number of optimizer steps that it has had.
    folder: Path  # An absolute path.
    is_adapter: bool  # The folder holds a LoRA adapter, and not a full model.


class Request(NamedTuple):
    """Asks for one completion of a prompt. The requests of a group have equal prompts and different seeds."""

    prompt_ids: Sequence[int]
    max_new_tokens: int
    seed: int  # Below 2**63.


class Completion(NamedTuple):
    token_ids: list[int]  # At least one. The last is the stop token, unless `max_new_tokens` was reached first.
    # Each token's log-probability under the policy, with the logits divided by `sampling.temperature`.
    log_probs: list[float]


class Sampler(Protocol):
    """Samples with the `sampling` settings, and ends each completion at any of the stop tokens that it was given."""

    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[Completion]:
        """Return a completion for each request, in their order. All of them come from `policy`, and from no other."""

    def release(self) -> None:
        """Free whatever memory the sampler holds in this process. It can sample again afterwards."""

    def close(self) -> None:
        """End the sampler's use. If another thread is in `sample`, that call soon raises an exception."""
