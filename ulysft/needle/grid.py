"""What `ulysft needle` is asked to measure, and how the command line writes it."""

import math
from typing import NamedTuple

from ulysft.errors import UserError, suggest
from ulysft.needle.needles import KINDS
from ulysft.units import parse_count

MAX_DEPTHS = 101
MAX_REPEATS = 1000
_DEPTHS_HINT = (
    f"Give the number of evenly spaced depths, from 2 to {MAX_DEPTHS}, or list the depths from 0 to 1, as in "
    "--depths 0,0.5,1."
)


class Grid(NamedTuple):
    """The grid has a cell for each kind, length and depth, and asks `repeats` questions in each cell."""

    lengths: tuple[int, ...]  # In tokens, ascending.
    depths: tuple[float, ...]  # From 0, the start of the document, to 1. They are ascending too.
    kinds: tuple[str, ...]
    repeats: int
    seed: int
    haystack: str | None  # The source of the user's documents. None stands for the bundled text.


def parse_grid(*, lengths: str, depths: str, kinds: str, repeats: int, seed: int, haystack: str | None) -> Grid:
    """Check the options of the same names, and raise `UserError` for a mistake."""
    if not 1 <= repeats <= MAX_REPEATS:
        raise UserError(f"--repeats is {repeats}.", f"Expected a number from 1 to {MAX_REPEATS:,}.")
    if haystack == "":
        raise UserError("--haystack is empty.", "Give the path of your documents, or leave the option out.")
    token_counts = {parse_count(length, "An entry of --lengths") for length in lengths.split(",")}
    return Grid(tuple(sorted(token_counts)), _parse_depths(depths), _parse_kinds(kinds), repeats, seed, haystack)


def _parse_depths(text: str) -> tuple[float, ...]:
    try:
        numbers = [float(entry) for entry in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if len(numbers) == 1 and numbers[0] in range(2, MAX_DEPTHS + 1):
        count = int(numbers[0])
        return tuple(round(index / (count - 1), 4) for index in range(count))
    if len(numbers) > MAX_DEPTHS or not all(0 <= depth <= 1 for depth in numbers):
        raise UserError(f"--depths is {text!r}.", _DEPTHS_HINT)
    return tuple(sorted(set(numbers)))


def _parse_kinds(text: str) -> tuple[str, ...]:
    kinds = [kind.strip() for kind in text.split(",")]
    for kind in kinds:
        if kind not in KINDS:
            problem = f"--kinds has {kind!r}, which is not a kind of needle.{suggest(kind, KINDS)}"
            raise UserError(problem, f"List one or more of {', '.join(KINDS)}, with commas between them.")
    return tuple(kind for kind in KINDS if kind in kinds)
