"""Errors that are shown as one message, without a traceback."""

import difflib
from collections.abc import Iterable

from ulysft.redaction import redact


class Failure(Exception):
    """The run cannot continue. `problem` says why, `hint` what to change, and the message is both."""

    status = 1
    # Set on all ranks but one when they have agreed on an error, so that it is printed once.
    quiet = False

    def __init__(self, problem: str = "", hint: str = "") -> None:
        problem, hint = redact(problem), redact(hint)
        super().__init__(problem + " " * bool(hint and not problem.endswith("\n")) + hint)
        self.problem, self.hint = problem, hint


class UserError(Failure, ValueError):
    """A mistake in the settings, the data or the environment."""

    status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to a misspelt word, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {near[0]}?" if near else ""


def brief(error: BaseException) -> str:
    """A library's message as one short sentence."""
    return f"{type(error).__name__}: {' '.join(redact(str(error)).split())[:300].rstrip('.')}."


class Unsupported(Exception):
    """Why a model cannot be trained exactly, as a clause, and what helps. Whoever catches it names the model."""

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.hint = hint
