"""Whether a quoted cell of several lines is one cell, or rows that lie between two stray quotes.

Both are valid CSV. What tells them apart is that swallowed lines are rows: each has the header's number of cells.
"""

import re
from enum import IntEnum

from ulysft.data.sources.readers.headers import Header


class Swallowed(IntEnum):
    NO = 0
    PERHAPS = 1
    LIKELY = 2


def swallowed(lines: list[str], cells: list[str], header: Header) -> Swallowed:
    """`lines` are one row's, and `cells` what they give if the quotes are meant."""
    separator = header.separator

    def is_row(line: str) -> bool:
        return header.fits(line.split(separator))

    if len(lines) < 2 or header.end < 2 or not (is_row(lines[0]) and is_row(lines[-1])):
        return Swallowed.NO
    filled = [line for line in lines if line.strip()]
    rows = sum(is_row(line) and _is_filled(line.split(separator), header) for line in filled)
    if 3 * rows < 2 * len(filled) or _is_quoted_throughout(lines, separator):
        return Swallowed.NO
    if not header.fits(cells):
        return Swallowed.LIKELY
    inside = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
    if separator != "\t" and not header.spaced and 2 * inside.count(f"{separator} ") > inside.count(separator):
        # The commas of sentences, unless this table's cells begin with a space.
        return Swallowed.PERHAPS if all(re.match(r" \S", cell) for cell in cells[1:]) else Swallowed.NO
    return Swallowed.LIKELY if rows == len(filled) and '"' not in inside else Swallowed.PERHAPS


def _is_quoted_throughout(lines: list[str], separator: str) -> bool:
    """As `csv.QUOTE_ALL` and `QUOTE_NONNUMERIC` write a row, and as a user says that its quotes are meant."""
    between = re.escape(separator)
    outside = re.sub(rf'(^|(?<={between})) *"[^"]*(""[^"]*)*"', "", "".join(lines))
    return not re.search(rf"[^\d\s.{between}-]", outside) and sum(line.count('"') for line in lines) > 2


def _is_filled(cells: list[str], header: Header) -> bool:
    """Code that is indented with tabs, or ends in a comma, has the separators too, but nothing on one side of them."""
    filled = {at for at, cell in enumerate(cells) if cell.strip(' \t\r\n"')}
    return len(filled) > 1 and len(filled.intersection(header.fields.values())) >= min(2, len(header.fields))
