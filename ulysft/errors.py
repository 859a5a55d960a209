"""Errors that are shown as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class Failure(Exception):
    """The run cannot go on, and the message says why and what to change."""

    status = 1
    # Set on all ranks but one when they have agreed on an error, so that it is printed once.
    quiet = False


class UserError(Failure, ValueError):
    """A mistake in the settings, the data or the environment."""

    status = 2


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to a misspelt word, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {near[0]}?" if near else ""
