"""Parses and formats counts, sizes and durations as people write and read them.

Each parser takes a `name`, which is what its error message calls the value.
"""

import re
from fractions import Fraction

from ulysft.errors import UserError

MIB = 2**20
GIB = 2**30

_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20}
# Every size is binary, because memory is sold in powers of two: an "80GB" GPU holds about 80 GiB.
_SIZE_UNITS = {
    "b": 1,
    **dict.fromkeys(("k", "kb", "kib"), 2**10),
    **dict.fromkeys(("m", "mb", "mib"), 2**20),
    **dict.fromkeys(("g", "gb", "gib"), 2**30),
    **dict.fromkeys(("t", "tb", "tib"), 2**40),
}
_DURATION_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}

_QUANTITY = re.compile(
    r"""
    (?P<number>
        (?: \d{1,3}(?:,\d{3})+ | \d[\d_]{0,30} )  # The whole part may be grouped, as in 1,000 or 1_000.
        (?: \.\d{1,30} )?
        (?: e\+?\d{1,2} )?
    )
    \s* (?P<unit>[a-z]*)
    """,
    re.VERBOSE,
)
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)")  # [days-]hours:minutes:seconds, as in SLURM.
_TWO_PART_CLOCK = re.compile(r"(\d{1,9}):(\d\d?)")
_BETWEEN_TERMS = re.compile(r"(?<=[a-z])\s*(?=\d)")  # This splits 1h30m into 1h and 30m.


def parse_count(value: int | float | str, name: str) -> int:
    """Parse a whole number above zero. `10M` is ten million, and `128Ki` is 131,072."""
    count = _parse_quantity(str(value), _COUNT_UNITS)
    if count is None or count.denominator != 1 or count < 1:
        raise UserError(f"{name} is {value!r}.", "Expected a whole number above zero, such as 2048, 128Ki or 10M.")
    return int(count)


def parse_size(value: str, name: str) -> int:
    """Return the bytes in a size such as `80GB`. The unit is required."""
    size = _parse_quantity(value, _SIZE_UNITS)
    if not size:
        raise UserError(f"{name} is {value!r}.", "Expected a size with its unit, such as 80GB or 1.5TB.")
    return int(size)


def parse_duration(value: str, name: str) -> float:
    """Return the seconds in `90s`, `30m`, `1h30m` or `2d`, or in a clock's `1:30:00` or `2-00:00:00`."""
    text = value.strip().lower()
    if ambiguous := _TWO_PART_CLOCK.fullmatch(text):
        first, second = map(int, ambiguous.groups())
        hint = f"Write {first}h{second}m for hours and minutes, or {first}m{second}s for minutes and seconds."
        raise UserError(f"{name} is {value!r}, which is ambiguous.", hint)
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = clock.groups(default="0")
        text = f"{days}d{hours}h{minutes}m{seconds}s"
    terms = [_parse_quantity(term, _DURATION_UNITS) for term in _BETWEEN_TERMS.split(text)]
    total = sum(term for term in terms if term is not None)
    if None in terms or total == 0:
        raise UserError(f"{name} is {value!r}.", "Expected a duration with its unit, such as 90s, 30m, 1h or 2d.")
    return float(total)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    """Return a number with its noun, as in "1 step" or "1,024 steps". Pass `plural` if it is not `noun` plus "s"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def format_size(size: float) -> str:
    """Format a number of bytes in GiB, or in MiB if it is less than one GiB."""
    if abs(size) >= GIB:
        return f"{size / GIB:,.1f} GiB"
    return f"{size / MIB:,.1f} MiB"


def format_duration(seconds: float) -> str:
    """Format a duration as `2h05m`, `3m20s` or `45s`."""
    minutes, extra_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{extra_seconds:02}s"
    return f"{extra_seconds}s"


def _parse_quantity(text: str, units: dict[str, int]) -> Fraction | None:
    """Return the exact value of a number followed by one of the units, or None if the text is anything else."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match["unit"] not in units:
        return None
    number = Fraction(re.sub("[,_]", "", match["number"]))
    return number * units[match["unit"]]


def is_percentage(metric: str) -> bool:
    """Whether the metric of this name is a share, which people read as a percentage."""
    return metric.endswith(("accuracy", "exact_match", "fraction", "f1"))
