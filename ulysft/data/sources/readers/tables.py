"""Reads CSV and TSV with the `csv` module. Every cell is text, so `007` stays `007` and `NA` stays `NA`.

Title lines above the header are skipped. A header that is repeated, as `cat a.csv b.csv` repeats it, is skipped too,
along with its titles. A line whose meaning is unclear is reported, and never guessed at.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from functools import cached_property
from typing import NamedTuple

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.headers import BOM, MAX_TITLE_LINES, STANDALONE_FIELDS, Header, HeaderParser
from ulysft.data.sources.readers.quotes import StrayQuote, detect_stray_quote
from ulysft.data.sources.readers.text import TextFile, open_text
from ulysft.data.sources.records import BadRecord, Record, quote, too_large
from ulysft.errors import UserError
from ulysft.units import format_count

_QUOTING_HINT = (
    'If a cell holds a quote, a separator or a line break, put the cell in "quotes" and double each quote inside it.'
)
_STRAY_QUOTE_HINT = (
    'If the quote is text, put its cell in quotes and double it, as in """Hello". '
    "If these lines are one row, put each of its cells in quotes."
)
_MAX_TITLE_CHARS = 1000
_TITLE_SIMILARITY = 0.7
_QUOTING_SAMPLE_CHARS = 2**22  # This much of a table is searched for cells that are properly quoted.


class _Row(NamedTuple):
    line: int
    offset: int
    size: int
    lines: list[str]
    cells: list[str]
    header: Header  # The nearest one above the row.


class _ColumnNames(NamedTuple):
    unique: list[str]  # A different name for each column.
    fields: set[str]  # Those of the names whose columns may be trained on.


def read(reading: Reading) -> Iterator[Record]:
    """Yield a record for each row of the table."""
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_BYTES))
    with open_text(reading.file) as file:
        header, titles = HeaderParser(file, reading).find_header()
    if header is None:
        return

    title_widths = [title.name_count for title in titles if title.name_count > 1 and not title.is_spaced]
    if len(set(title_widths)) < len(title_widths):  # Lines of equal width may be a table whose names we do not know.
        reading.file.warn(
            f"{file.name}:{titles[0].line}: The lines above the header in line {header.line} are skipped as titles. "
            "If they are a table, move that table into a separate file."
        )
    with open_text(reading.file) as file:
        rows = _without_repeated_titles(_scan_rows(file, reading, header), titles, file.name)
        yield from _RecordBuilder(file, reading, header).build_records(rows)


def _scan_rows(file: TextFile, reading: Reading, header: Header) -> Iterator[_Row | Header]:
    """Yield the first `header`, and then each row that is not blank and each repetition of the header."""
    parser = HeaderParser(file, reading)
    file.skip_to(header.line, header.offset)
    while first_line := file.readline():
        line = file.line - 1
        offset = file.offset - len(first_line)
        lines = [first_line]
        cells = None
        # A header may have another separator, which would fail to parse. So only an open quote is followed first.
        if '"' in first_line and first_line.count('"') % 2:
            cells = _parse_row(file, lines, header)

        new_header: Header | None
        if line == header.line:
            new_header = parser.parse("".join(lines), line, offset, header.separator)
        else:
            new_header = parser.parse_repeated_header(lines, line, offset, header)
        if new_header:
            header = new_header
            yield header
            continue

        cells = cells or _parse_row(file, lines, header)
        if any(cell.strip(" \t\x1a") for cell in cells):  # Old tools end a file with Ctrl-Z.
            parser.check_next_row(cells, line, header)
            yield _Row(line, offset, file.offset - offset, lines, cells, header)


def _parse_row(file: TextFile, lines: list[str], header: Header) -> list[str]:
    """Parse the row whose first line was just read into `lines`. Any further lines of it are read and appended."""
    line = file.line - 1
    offset = file.offset - len(lines[0])
    reached_end = False

    def read_lines() -> Iterator[str]:
        nonlocal reached_end
        yield lines[0]
        while raw := file.readline():
            lines.append(raw)
            if file.offset - offset > records.MAX_RECORD_BYTES:
                raise too_large(f"{file.name}:{line}")
            yield raw
        reached_end = True

    try:
        return next(
            csv.reader(read_lines(), delimiter=header.separator, skipinitialspace=header.is_spaced, strict=True)
        )
    except csv.Error:
        # This cannot be a skippable `BadRecord`, because it is unknown where the next row begins.
        problem = "is never closed" if reached_end else "closes before its cell ends"
        raise UserError(f"{file.name}:{line}: A quote in this row {problem}.", _QUOTING_HINT) from None


def _without_repeated_titles(items: Iterator[_Row | Header], titles: list[Header], file_name: str) -> Iterator[_Row]:
    """Yield the rows, except those above a repeated header that repeat the file's `titles`. Refuse any other title.

    Short rows are held back for a while, since only a header below them can show that they are titles.
    """
    known_titles = [_normalize_title(title.raw) for title in titles]
    held_back: deque[_Row] = deque()
    for item in items:
        if isinstance(item, Header):
            while held_back and _normalize_title(held_back[-1].lines[0]) in known_titles:
                held_back.pop()
            title = _find_other_title(held_back, known_titles)
            if title:
                raise UserError(
                    f"{file_name}:{title.line}: This looks like a title of the table whose header is in line "
                    f"{item.line}.",
                    "If it is a title, delete the line. If it is a row, correct it, and move the table below it into "
                    "a separate file.",
                )
            capacity = 0
        else:
            held_back.append(item)
            could_be_title = item.size < _MAX_TITLE_CHARS and len(item.lines) == 1
            capacity = MAX_TITLE_LINES if could_be_title else 0
        while len(held_back) > capacity:
            yield held_back.popleft()
    yield from held_back


def _find_other_title(rows: deque[_Row], known_titles: list[str]) -> _Row | None:
    """Return a row that looks like a title, if there is one among the `rows` just above a repeated header."""
    if not rows:
        return None
    last = rows[-1]
    needs_several_cells = STANDALONE_FIELDS.isdisjoint(last.header.fields)
    if (
        not last.header.fits(last.cells)
        or (needs_several_cells and not any(cell.strip() for cell in last.cells[1:]))
        or (_is_punctuated_like_prose(last) and not _is_punctuated_like_prose(rows[0]))
        or get_close_matches(_normalize_title(last.lines[0]), known_titles, cutoff=_TITLE_SIMILARITY)
    ):
        return last
    # A byte-order mark shows where a joined file began, so all from there to the header is its title.
    return next((row for row in reversed(rows) if BOM.match(row.lines[0])), None)


def _is_punctuated_like_prose(row: _Row) -> bool:
    return len(row.cells) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])


def _normalize_title(title: str) -> str:
    """Reduce a title to what two exports have in common. Theirs differ in a date or a page number."""
    return re.sub(r"\d+", "0", BOM.sub("", title)).strip(' \t\r\n,;|"')


class _RecordBuilder:
    """Checks the rows of one table, and turns them into records."""

    def __init__(self, file: TextFile, reading: Reading, first_header: Header) -> None:
        self._file = file
        self._reading = reading
        self._first_header = first_header
        self._has_warned_of_quote = False

    def build_records(self, rows: Iterator[_Row]) -> Iterator[Record]:
        header = self._first_header
        names = self._name_columns(header)
        for row in rows:
            # A stream that resumes cannot seek, since only the lines above its record tell which header applies.
            if row.offset < self._reading.offset:
                continue
            if row.header is not header:
                header = row.header
                names = self._name_columns(header)
            data: dict[str, str] | BadRecord
            try:
                self._check_quotes(row)
                self._check_cell_count(row)
                data = self._decode_cells(row, names)
            except BadRecord as error:
                data = error
            yield Record(self._reading.file_index, row.line, row.offset, row.size, data)

    def _name_columns(self, header: Header) -> _ColumnNames:
        """Give each column a unique name. One that has none, or a repeated one, is named by its position."""
        location = f"{self._file.name}:{header.line}"
        unique_names: list[str] = []
        try:
            written_names = [self._file.decode(cell).strip() for cell in header.cells[: header.column_count]]
            for number, name in enumerate(written_names, 1):
                while not name or name in unique_names:
                    name = f"{name} (column {number})" if name else f"column {number}"
                unique_names.append(name)
            field_names = set(self._reading.columns.needed(unique_names))
        except BadRecord as error:
            raise error.to_user_error(location) from None
        for name in field_names:
            if written_names.count(name) > 1:
                raise UserError(f"{location}: Two columns are named {quote(name)}.", "Rename or remove one of them.")
        return _ColumnNames(unique_names, field_names)

    def _decode_cells(self, row: _Row, names: _ColumnNames) -> dict[str, str]:
        """Return the row's cells by name. Inside them, the table's own line ending becomes a newline."""
        header = row.header
        line_ending = header.raw[len(header.raw.rstrip("\r\n")) :] or "\n"
        data = {}
        for name, written_name, cell in zip(names.unique, header.names, row.cells, strict=False):
            if name in names.fields:
                data[name] = self._file.decode(cell).replace(line_ending, "\n")
            elif written_name or cell.strip():
                data[name] = self._file.decode_leniently(cell).replace(line_ending, "\n")
        return data

    def _check_cell_count(self, row: _Row) -> None:
        """Refuse a row in which a stray separator or line break would shift text into the wrong field."""
        header = row.header
        if header.fits(row.cells):
            return
        problem = (
            f"The row has {format_count(len(row.cells), 'cell')}, but the header (line {header.line}) has "
            f"{format_count(header.column_count, 'column')}."
        )
        hint = _QUOTING_HINT
        if header.is_spaced or not header.has_enough_fields:
            hint = f"If line {header.line} is a title, delete it. {hint}"
        raise BadRecord("wrong number of cells", problem, hint)

    def _check_quotes(self, row: _Row) -> None:
        """Refuse a row that may be several rows, joined by a stray quote. In a properly quoted table, only warn."""
        verdict = detect_stray_quote(row.lines, row.cells, row.header)
        if verdict is StrayQuote.UNLIKELY or self._was_accepted_in_format_1(verdict):
            return
        last_line = row.line + len(row.lines) - 1
        problem = f"A quote joins lines {row.line} to {last_line} into one row, but they look like separate rows."
        if not (row.header.fits(row.cells) and self._is_properly_quoted):
            raise BadRecord("stray quote", problem, _STRAY_QUOTE_HINT)
        if verdict is StrayQuote.LIKELY and not self._has_warned_of_quote:
            self._has_warned_of_quote = True
            self._reading.file.warn(f"{self._file.name}:{row.line}: {problem} {_STRAY_QUOTE_HINT}")

    def _was_accepted_in_format_1(self, verdict: StrayQuote) -> bool:
        """Release 0.1.0 refused only likely stray quotes, and its runs resume with the rows that they had."""
        return self._reading.file.began_in_format_1 and verdict is StrayQuote.POSSIBLE

    @cached_property
    def _is_properly_quoted(self) -> bool:
        """Whether the table's beginning has a cell that is rightly quoted for its separators or line breaks.

        The program that wrote such a table leaves no stray quotes, and one of its cells may look like rows by chance.
        """
        with open_text(self._reading.file) as file, suppress(UserError):
            for row in _scan_rows(file, self._reading, self._first_header):
                if isinstance(row, _Row) and row.header.fits(row.cells):
                    needs_quotes = len(row.lines) > 1 or any(row.header.separator in cell for cell in row.cells)
                    if needs_quotes and detect_stray_quote(row.lines, row.cells, row.header) is StrayQuote.UNLIKELY:
                        return True
                if file.offset > _QUOTING_SAMPLE_CHARS:
                    break
        return False
