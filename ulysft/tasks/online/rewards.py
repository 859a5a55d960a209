"""Calls the user's reward function, with the keyword arguments that TRL's `GRPOTrainer` passes to one."""

import asyncio
import copy
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ulysft.data.formats.field_names import CONVERSATION_FIELDS, QUESTION_FIELDS
from ulysft.data.sources.records import quote
from ulysft.errors import UserError
from ulysft.runtime.user_function import UserFunction
from ulysft.sampling.episodes import Prompt, Rollout

_RESUME_HINT = "Fix the function, and run the same command again to resume."


class Group(NamedTuple):
    """A prompt with its rollouts."""

    prompt: Prompt
    given_prompt: str | list[Any]  # The prompt as the record has it: as text, or as a list of messages.
    rollouts: Sequence[Rollout]
    record_id: Any = None  # The `id` of the prompt's record, if it has one.


def prompt_in(fields: Mapping[str, Any]) -> Any:
    """Return the value of the field that holds a record's prompt, or None if it has no such field."""
    return next((fields[name] for name in ("prompt", *CONVERSATION_FIELDS, *QUESTION_FIELDS) if name in fields), None)


class RewardFunction(UserFunction):
    """It is called once for each group, and gets only the arguments that it names, unless it takes `**kwargs`."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "reward function")
        self._parameters = inspect.signature(self.function).parameters
        # All steps use one event loop, since a client or a semaphore of the user's belongs to the first that uses it.
        self._runner = asyncio.Runner()

    def score(self, groups: Sequence[Group]) -> list[list[float]]:
        """Return the rewards of each group. An async function gets all groups at once."""
        if not inspect.iscoroutinefunction(self.function):
            return [self._checked(self._call(group), group) for group in groups]

        async def score_all() -> list[list[float]]:
            return await asyncio.gather(*map(self._score_concurrently, groups))

        return self._runner.run(score_all())

    def close(self) -> None:
        self._runner.close()

    def _call(self, group: Group) -> Any:
        arguments = self._arguments(group)
        try:
            return self.function(**arguments)
        except (Exception, SystemExit) as error:
            raise self._failure(error, group) from None

    async def _score_concurrently(self, group: Group) -> list[float]:
        awaitable = self._call(group)
        try:
            returned = await awaitable
        except Exception as error:
            raise self._failure(error, group) from None
        return self._checked(returned, group)

    def _failure(self, error: BaseException, group: Group) -> UserError:
        return UserError(f"{group.prompt.source}: {self.describe_failure(error)}", _RESUME_HINT)

    def _arguments(self, group: Group) -> dict[str, Any]:
        """Return the function's arguments. Each is a list with an item for every rollout."""
        prompt, given_prompt, rollouts = group.prompt, group.given_prompt, group.rollouts
        is_conversation = isinstance(given_prompt, list)
        available = {name: [value] * len(rollouts) for name, value in prompt.record.items()} | {
            "prompts": [given_prompt] * len(rollouts),
            "completions": [rollout.messages if is_conversation else rollout.text for rollout in rollouts],
            "completion_ids": [rollout.token_ids for rollout in rollouts],
            "extras": [rollout.extras for rollout in rollouts],
        }
        arguments: dict[str, Any] = {}
        for name, parameter in self._parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= available
            elif name in available:
                arguments[name] = available[name]
            elif parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL:
                raise UserError(
                    f"{prompt.source}: The reward function {self.name} takes the argument {name}, but the record has "
                    "no such field.",
                    f"The arguments that it can take for this record are {', '.join(available)}.",
                )
        # The function may change its arguments, and the rollouts' tokens are still to be trained on.
        return {name: copy.deepcopy(values) if name != "extras" else values for name, values in arguments.items()}

    def _checked(self, returned: Any, group: Group) -> list[float]:
        try:
            rewards = [] if isinstance(returned, str | dict) else [float(reward) for reward in returned]
        except (TypeError, ValueError, OverflowError):
            rewards = []
        if len(rewards) != len(group.rollouts) or not all(map(math.isfinite, rewards)):
            raise UserError(
                f"{group.prompt.source}: The reward function {self.name} returned {quote(returned, 200)}, but it must "
                f"return a list of {len(group.rollouts)} finite numbers, one for each completion.",
                _RESUME_HINT,
            )
        return rewards
