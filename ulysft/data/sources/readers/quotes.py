"""Tells whether a quoted cell of several lines is one cell, or rows that lie between two stray quotes.

Both are valid CSV. What tells them apart is that each swallowed line has the header's number of cells.
"""

import re
from enum import Enum, auto

from ulysft.data.sources.readers.headers import Header


class StrayQuote(Enum):
    """How likely it is that a stray quote has joined the lines of a row."""

    UNLIKELY = auto()
    POSSIBLE = auto()
    LIKELY = auto()


def detect_stray_quote(lines: list[str], cells: list[str], header: Header) -> StrayQuote:
    """Judge one row from its raw `lines`, and the `cells` that they give if the quotes are meant."""
    separator = header.separator
    if len(lines) < 2 or header.column_count < 2:
        return StrayQuote.UNLIKELY
    if not header.fits(lines[0].split(separator)) or not header.fits(lines[-1].split(separator)):
        return StrayQuote.UNLIKELY
    nonblank_lines = [line for line in lines if line.strip()]
    row_count = sum(_looks_like_row(line, header) for line in nonblank_lines)
    is_mostly_rows = 3 * row_count >= 2 * len(nonblank_lines)
    if not is_mostly_rows or _is_fully_quoted(lines, separator):
        return StrayQuote.UNLIKELY
    if not header.fits(cells):
        return StrayQuote.LIKELY

    quoted_text = "".join(cell for cell in cells if "\n" in cell or "\r" in cell)
    has_prose_commas = 2 * quoted_text.count(f"{separator} ") > quoted_text.count(separator)
    if has_prose_commas and separator != "\t" and not header.is_spaced:
        # The commas are those of sentences, unless this table's cells begin with a space anyway.
        cells_begin_with_space = all(re.match(r" \S", cell) for cell in cells[1:])
        return StrayQuote.POSSIBLE if cells_begin_with_space else StrayQuote.UNLIKELY
    if row_count == len(nonblank_lines) and '"' not in quoted_text:
        return StrayQuote.LIKELY
    return StrayQuote.POSSIBLE


def _looks_like_row(line: str, header: Header) -> bool:
    """Whether a line has the header's number of cells, with text in those that matter.

    Code that is indented with tabs, or ends in a comma, has the separators too, but nothing on one side of them.
    """
    cells = line.split(header.separator)
    if not header.fits(cells):
        return False
    filled_columns = {column for column, cell in enumerate(cells) if cell.strip(' \t\r\n"')}
    filled_fields = filled_columns.intersection(header.fields.values())
    return len(filled_columns) > 1 and len(filled_fields) >= min(2, len(header.fields))


def _is_fully_quoted(lines: list[str], separator: str) -> bool:
    """Whether several cells are quoted, and all others are numbers.

    `csv.QUOTE_ALL` and `csv.QUOTE_NONNUMERIC` write such rows, and it is how a user says that the quotes are meant.
    """
    text = "".join(lines)
    separator = re.escape(separator)
    unquoted_text = re.sub(rf'(^|(?<={separator})) *"[^"]*(""[^"]*)*"', "", text)
    return text.count('"') > 2 and not re.search(rf"[^\d\s.{separator}-]", unquoted_text)
