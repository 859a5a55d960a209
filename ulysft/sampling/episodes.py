"""Episodes: rollouts in which the user's code takes turns with the model, as when it runs the model's tool calls.

An episode is one sequence of tokens that only grows. What the model has sampled is never rendered or tokenized again.
"""

import json
import pickle
import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any, NamedTuple

import xxhash

from ulysft.data.chat.renderer import Message, TemplateOptions
from ulysft.data.sources.records import BadRecord
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError, describe_error
from ulysft.runtime.user_function import UserFunction
from ulysft.sampling.base import Completion, Request

_MARKER = "Marker7"
_CALL_ID = "call00000"  # Mistral's templates insist on ids of nine characters.


class Prompt(NamedTuple):
    source: str  # Its record's file and line.
    ids: list[int]
    record: dict[str, Any]
    template_options: TemplateOptions


class Rollout(NamedTuple):
    """A finished episode. The lists of tokens cover what follows the prompt, and end with a sampled token."""

    token_ids: list[int]
    is_sampled: list[bool]
    log_probs: list[float]  # One for each sampled token.
    text: str
    messages: list[Message]  # The last is the model's.
    is_truncated: bool  # The episode ran out of tokens.
    extras: dict[str, Any]


class EpisodeSettings(NamedTuple):
    vocabulary: Vocabulary
    stop_token_ids: Sequence[int]
    max_new_tokens: int


class _EpisodeOver(BaseException):
    """Ends the user's function. It is no `Exception`, so that the function's own handlers let it pass."""


class Episode:
    """One rollout in progress, which the user's rollout function plays.

    `record` is the prompt's record. Whatever the function puts into the dict `extras` is handed on for scoring.
    """

    def __init__(self, prompt: Prompt, seed: int, settings: EpisodeSettings) -> None:
        self.record = json.loads(json.dumps(prompt.record))  # Each episode may change its own copy.
        self.extras: dict[str, Any] = {}
        self._prompt = prompt
        self._seed = seed
        self._settings = settings
        self._token_ids: list[int] = []
        self._is_sampled: list[bool] = []
        self._log_probs: list[float] = []
        self._messages: list[Message] = []
        self._is_truncated = False
        # What the user's code has added since the model's last turn. It joins the tokens only if another turn follows.
        self._added_messages: list[Message] = []
        self._added_text = ""
        self._sample: Callable[[Request], Completion]

    def generate(self) -> str:
        """Sample the model's next turn, and return its text without the token that ends it.

        If `sampling.max_new_tokens` leaves no room for a turn, this call raises an exception that ends the episode.
        """
        added_ids = self._tokenize_additions()
        request = self._request(added_ids)
        if request.max_new_tokens < 1:
            self._is_truncated = True
            raise _EpisodeOver
        return self._append_turn(added_ids, self._sample(request))

    def add_message(self, content: str, role: str = "tool", **keys: Any) -> None:
        """Add a tool's result, or with `role="user"` the user's reply. The chat template formats it.

        `keys` are further keys of the message, such as the tool's `name`.
        """
        self._require_text(content, "add_message")
        if not self._token_ids or self._added_text:
            raise ValueError("add_message must follow generate or another add_message.")
        self._added_messages.append({"role": role, "content": content, **keys})

    def add_text(self, text: str) -> None:
        """Add text exactly as it is written, without the chat template."""
        self._require_text(text, "add_text")
        self._added_text += text

    def _require_text(self, value: object, method: str) -> None:
        if not isinstance(value, str):
            raise TypeError(f"{method} takes text, but got a value of type {type(value).__name__}.")

    def _tokenize_additions(self) -> list[int]:
        vocabulary = self._settings.vocabulary
        text = self._added_text
        if self._added_messages:
            text = _text_up_to_next_answer(vocabulary, self._added_messages, self._prompt.template_options) + text
        return vocabulary.backend.encode(text, add_special_tokens=False).ids if text else []

    def _request(self, added_ids: list[int]) -> Request:
        new_ids = self._token_ids + added_ids
        prompt_ids = self._prompt.ids + new_ids if new_ids else self._prompt.ids
        seed = seed_of(self._seed, len(new_ids))
        return Request(prompt_ids, self._settings.max_new_tokens - len(new_ids), seed)

    def _append_turn(self, added_ids: list[int], completion: Completion) -> str:
        self._token_ids += [*added_ids, *completion.token_ids]
        self._is_sampled += [False] * len(added_ids) + [True] * len(completion.token_ids)
        self._log_probs += completion.log_probs
        self._is_truncated = completion.token_ids[-1] not in self._settings.stop_token_ids
        text = self._decode(completion.token_ids)
        self._messages += [*self._added_messages, {"role": "assistant", "content": text}]
        self._added_messages, self._added_text = [], ""
        return text

    def _decode(self, token_ids: list[int]) -> str:
        has_stopped = token_ids[-1] in self._settings.stop_token_ids
        return self._settings.vocabulary.decode(token_ids[:-1] if has_stopped else token_ids)

    def _finish(self) -> Rollout:
        """What was added after the model's last turn is left out, so that it cannot be taken for the answer."""
        try:
            pickle.dumps(self.extras)
        except Exception as error:
            raise UserError(
                f"{self._prompt.source}: The episode's extras cannot be sent to the other ranks, because pickling them "
                f"failed with {describe_error(error)}",
                "Put only plain data into episode.extras, such as numbers, text, lists and dictionaries.",
            ) from None
        text = self._decode(self._token_ids)
        return Rollout(
            self._token_ids, self._is_sampled, self._log_probs, text, self._messages, self._is_truncated, self.extras
        )


def seed_of(*parts: object) -> int:
    """Derive a seed below 2**63 that is the same in every process."""
    return xxhash.xxh3_64_intdigest(repr(parts).encode()) >> 1


def play(
    episodes: Sequence[Episode], function: UserFunction | None, sample: Callable[[list[Request]], list[Completion]]
) -> list[Rollout]:
    """Play the episodes with the user's `function`, or without one as a single turn each."""
    if not episodes:
        return []
    if function is None:
        for episode, completion in zip(episodes, sample([episode._request([]) for episode in episodes]), strict=True):
            episode._append_turn([], completion)
    else:
        _play_in_rounds(episodes, function, sample)
    return [episode._finish() for episode in episodes]


def _play_in_rounds(
    episodes: Sequence[Episode], function: UserFunction, sample: Callable[[list[Request]], list[Completion]]
) -> None:
    """Run each episode in a thread. Once all of them wait for a turn or have ended, sample those turns as one batch."""
    # Each thread reports its index with a request, with the error that ended it, or with None once it is done.
    reports: SimpleQueue[tuple[int, Request | BaseException | None]] = SimpleQueue()
    inboxes: list[SimpleQueue[Completion | None]] = [SimpleQueue() for _ in episodes]

    def run_episode(index: int) -> None:
        def wait_for_turn(request: Request) -> Completion:
            reports.put((index, request))
            completion = inboxes[index].get()
            if completion is None:
                raise _EpisodeOver
            return completion

        episodes[index]._sample = wait_for_turn
        try:
            function.function(episodes[index])
        except _EpisodeOver:
            pass
        except BaseException as error:
            reports.put((index, error))
            return
        reports.put((index, None))

    for index in range(len(episodes)):
        threading.Thread(target=run_episode, args=(index,), daemon=True).start()
    try:
        running = len(episodes)
        while running:
            requests = {}
            for index, report in sorted((reports.get() for _ in range(running)), key=lambda item: item[0]):
                if isinstance(report, Request):
                    requests[index] = report
                elif report is not None or not episodes[index]._token_ids:
                    raise _episode_error(episodes[index], function, report)
            running = len(requests)
            if requests:
                for index, completion in zip(requests, sample(list(requests.values())), strict=True):
                    inboxes[index].put(completion)
    finally:
        for inbox in inboxes:  # After an error, this ends the threads that are left.
            inbox.put(None)


def _episode_error(episode: Episode, function: UserFunction, error: BaseException | None) -> UserError:
    source = episode._prompt.source
    if error is None:
        problem = f"{source}: The rollout function {function.name} ended before the model had written anything."
        return UserError(problem, "Call episode.generate() at least once, in a plain function that is not async.")
    if isinstance(error, BadRecord):  # The chat template has refused a message.
        return error.to_user_error(source)
    hint = "Fix the function, and run the same command again to resume."
    return UserError(f"{source}: {function.describe_failure(error)}", hint)


def _text_up_to_next_answer(vocabulary: Vocabulary, messages: list[Message], options: TemplateOptions) -> str:
    """Return what the template writes after an answer's stop token: the `messages`, and the generation prompt.

    This renders a placeholder answer, since a template may rewrite the real one. If a tool's result follows, the
    placeholder is a call to that tool.
    """
    template = vocabulary.chat_template
    answer: Message = {"role": "assistant", "content": _MARKER}
    if any(message["role"] == "tool" for message in messages):
        if template.tool_role is None:
            raise template.record_error("leaves out the results of tools", 'Add them with role="user".')
        results = [{"name": "tool", "tool_call_id": _CALL_ID} | message for message in messages]
        messages = [
            result | {"role": template.tool_role} if message["role"] == "tool" else message
            for message, result in zip(messages, results, strict=True)
        ]
        if template.max_calls_per_turn:
            arguments = json.dumps({"key": _MARKER}) if template.needs_arguments_as_json else {"key": _MARKER}
            function = {"name": results[0]["name"], "arguments": arguments}
            call = {"id": results[0]["tool_call_id"], "type": "function", "function": function}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}

    exchange = [{"role": "user", "content": "Hi"}, answer]
    after_marker = template.render([*exchange, *messages], options, generation_prompt=True).partition(_MARKER)[2]
    # A call may end with a token of its own, and an earlier answer with another token than the last one.
    own_stop = template.trailing_special_token(template.end_at_stop_token(template.render(exchange, options), answer))
    stop_tokens = [token for token in (own_stop, template.earlier_stop_token) if token and token in after_marker]
    if not stop_tokens:
        raise template.record_error("does not end an earlier answer with a stop token", "Use episode.add_text instead.")
    return after_marker.partition(min(stop_tokens, key=after_marker.find))[2]
