"""Counts, sizes and durations as people write and read them."""

import re
from fractions import Fraction

from ulysft.errors import UserError

GIB = 2**30

_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20}
# Makers sell memory in powers of two: an "80GB" card holds about 80 GiB.
_SIZES = {"b": 1} | {
    prefix + suffix: 2**power
    for prefix, power in {"k": 10, "m": 20, "g": 30, "t": 40}.items()
    for suffix in ("", "b", "ib")
}
_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_CLOCK = re.compile(r"^(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d(?:\.\d+)?)$")
_AMOUNT = re.compile(r"((?:\d{1,3}(?:,\d{3})+|\d[\d_]{0,30})(?:\.\d{1,30})?(?:e\+?\d{1,2})?)\s*([a-z]*)")


def _amount(text: str, units: dict[str, int]) -> Fraction | None:
    match = _AMOUNT.fullmatch(text.strip().lower())
    if not match or match[2] not in units:
        return None
    return Fraction(re.sub("[,_]", "", match[1])) * units[match[2]]


def parse_count(value: int | float | str, name: str) -> int:
    """`10M` is ten million; `128Ki` is 131,072."""
    amount = _amount(str(value), _COUNTS)
    if amount is None or amount.denominator != 1 or amount < 1:
        raise UserError(f"{name} is {value!r}.", "Give a whole number above zero, such as 2048, 128Ki, 10M or 1.5B.")
    return int(amount)


def parse_size(value: str, name: str) -> int:
    amount = _amount(value, _SIZES)
    if not amount:
        raise UserError(f"{name} is {value!r}.", "Give a size with its unit, such as 80GB or 1.5TB.")
    return int(amount)


def parse_duration(value: str, name: str) -> float:
    """Seconds in `90s`, `30m`, `1h30m` or `2d`, or in a clock's `1:30:00` or `2-00:00:00`."""
    if short := re.fullmatch(r"(\d{1,9}):(\d\d?)", value.strip()):
        first, second = map(int, short.groups())
        hint = f"Write {first}h{second}m for hours and minutes, or {first}m{second}s for minutes and seconds."
        raise UserError(f"{name} is {value!r}, which can be read in two ways.", hint)
    spelt = _CLOCK.sub(lambda clock: "{}d{}h{}m{}s".format(*clock.groups("0")), value.strip())
    parts = [_amount(part, _SECONDS) for part in re.split(r"(?<=[a-z])\s*(?=\d)", spelt.lower())]
    if None in parts or not any(parts):
        raise UserError(f"{name} is {value!r}.", "Give a duration with its unit, such as 90s, 30m, 1h or 2d.")
    return float(sum(part for part in parts if part))


def format_size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if abs(size) >= GIB else f"{size / 2**20:,.1f} MiB"


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
