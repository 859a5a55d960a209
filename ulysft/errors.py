"""Errors that are shown as one message, without a traceback."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path

from ulysft.redaction import redact

_MAX_BRIEF_CHARACTERS = 300


class Failure(Exception):
    """The run cannot continue. `problem` says why, `hint` says what to change, and the message joins the two.

    Secrets in URLs are removed from both.
    """

    status = 1  # The command's exit status.
    # When the ranks have agreed on an error, all but one of them set this, so that it is printed only once.
    quiet = False

    def __init__(self, problem: str = "", hint: str = "") -> None:
        self.problem = redact(problem)
        self.hint = redact(hint)
        separator = " " if self.hint and not self.problem.endswith("\n") else ""
        super().__init__(self.problem + separator + self.hint)


class UserError(Failure, ValueError):
    """A mistake in the settings, the data or the environment."""

    status = 2


class UnsupportedModelError(Exception):
    """A model cannot be trained exactly.

    `reason` is only a clause. The code that catches the error knows the model's name, and makes a sentence of both.
    """

    def __init__(self, reason: str, hint: str | None = None) -> None:
        super().__init__(reason)
        self.hint = hint


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice nearest to a misspelt word, or an empty string if none is near."""
    matches = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]}?" if matches else ""


def suggest_path(path: str | os.PathLike[str]) -> str:
    """Return " Did you mean PATH?" for an existing path that differs only by misspellings, or else an empty string."""
    nearest = Path()
    try:
        for name in Path(path).parts:
            if not (nearest / name).exists():
                name = difflib.get_close_matches(name, os.listdir(nearest), n=1, cutoff=0.75)[0]
            nearest /= name
    except (OSError, ValueError, IndexError):
        return ""
    return "" if nearest == Path(path) else f" Did you mean {nearest}?"


def missing_path_error(key: str, path: str, expected: str) -> UserError:
    """Return the error for a setting or an option whose path does not exist. `expected` says what it takes."""
    return UserError(f"{key}={path} does not exist.{suggest_path(path)}", f"Set {key} to {expected}.")


def describe_error(error: BaseException) -> str:
    """Return a library's error as one short sentence, which begins with its type and holds no secret."""
    one_line = " ".join(redact(str(error)).split())
    return f"{type(error).__name__}: {one_line[:_MAX_BRIEF_CHARACTERS].rstrip('.')}."
