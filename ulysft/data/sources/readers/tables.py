"""CSV and TSV. Every cell is text, so `007` stays `007` and `NA` stays `NA`."""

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
from ulysft.data.sources.readers.headers import (
    MARK,
    MAX_TITLE_LINES,
    WHOLE_RECORDS,
    Header,
    Headers,
    Kind,
    heads,
)
from ulysft.data.sources.readers.quotes import Swallowed, swallowed
from ulysft.data.sources.readers.text import TextFile, open_text
from ulysft.data.sources.records import BadRecord, Record, quote, too_large
from ulysft.errors import UserError

_QUOTING = 'Put a cell that holds a quote, a separator or a line break in "quotes", and double the quotes inside it.'
_STRAY = (
    'If the quote is text, put its cell in quotes and double it, as in """Hello". '
    "If these lines are one row, put each of its cells in quotes."
)
_SAMPLE = 2**22  # how much of a table is searched for cells that are rightly quoted


class _Row(NamedTuple):
    line: int
    offset: int
    size: int
    lines: list[str]
    cells: list[str]
    header: Header
    fault: BadRecord | None = None


def read(reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_BYTES))
    with open_text(reading.file) as file:
        header, titles = Headers(file, reading).first()
    if header is None:
        return
    with open_text(reading.file) as file:
        yield from _Table(file, reading, header, titles).records()


class _Table:
    def __init__(self, file: TextFile, reading: Reading, first: Header, titles: list[Header]) -> None:
        self.file, self.reading, self.first = file, reading, first
        self.titles = [_without_numbers(title.raw) for title in titles]
        widths = [title.width for title in titles if title.width > 1 and not title.spaced]
        if len(set(widths)) < len(widths):  # they may be a table of their own, whose names we do not know
            said = f"{file.name}:{titles[0].line}: The lines above the header in line {first.line} are taken for titles"
            file.warn("taken for titles", lambda: f"{said}. If they are a table, give it a file of its own.")

    def records(self) -> Iterator[Record]:
        header = self.first
        names, ours = self._names(header)
        for row in self._without_titles(_rows(self.file, self.reading, header)):
            # A stream that resumes cannot seek: only the lines above its record say which header that is under.
            if row.offset < self.reading.offset:
                continue
            if row.header is not header:
                names, ours = self._names(header := row.header)
            data: dict[str, str] | BadRecord
            try:
                self._check(row)
                data = self._data(row, names, ours)
            except BadRecord as fault:
                data = fault
            yield Record(self.reading.number, row.line, row.offset, row.size, data)

    def _without_titles(self, rows: Iterator[_Row | Header]) -> Iterator[_Row]:
        """Short rows wait, since it takes a header below them to show that they are titles."""
        waiting: deque[_Row] = deque()
        for row in rows:
            if isinstance(row, Header):
                yield from self._above(row, list(waiting))
                waiting.clear()
                continue
            waiting.append(row)
            while len(waiting) > (MAX_TITLE_LINES if row.size < 1000 and len(row.lines) == 1 else 0):
                yield waiting.popleft()
        yield from waiting

    def _above(self, header: Header, rows: list[_Row]) -> list[_Row]:
        """Titles that the first table has too are passed over. What may be a title or a broken row is reported."""
        while rows and _without_numbers(rows[-1].lines[0]) in self.titles:
            rows.pop()
        start = len(rows)
        while start and (self._is_like_a_title(rows[start - 1]) or _ends_in_a_sentence(rows[:start])):
            start -= 1
        # A byte-order mark shows where the joined file begins.
        start = min(start, max((at for at, row in enumerate(rows) if MARK.match(row.lines[0])), default=start))
        problem = f"This looks like a title of the table whose header is in line {header.line}."
        fault = BadRecord("title line", problem, "Delete it. If it is a row, check it, and begin a new file below it.")
        return rows[:start] + [row._replace(fault=fault) for row in rows[start:]]

    def _is_like_a_title(self, row: _Row) -> bool:
        lone = not row.header.fields.keys() & WHOLE_RECORDS and not any(cell.strip() for cell in row.cells[1:])
        alike = get_close_matches(_without_numbers(row.lines[0]), self.titles, cutoff=0.7)
        return lone or bool(alike) or not row.header.fits(row.cells)

    def _names(self, header: Header) -> tuple[list[str], set[str]]:
        """A name of its own for each column, and those that we read."""
        where, names = f"{self.file.name}:{header.line}", []
        try:
            given = [self.file.decode(cell).strip() for cell in header.cells[: header.end]]
            for at, name in enumerate(given, 1):
                while not name or name in names:
                    name = f"{name} (column {at})" if name else f"column {at}"
                names.append(name)
            ours = set(self.reading.columns.find(names).values())
        except BadRecord as fault:
            raise fault.at(where) from None
        for name in ours:
            if given.count(name) > 1:
                raise UserError(f"{where}: Two columns are named {quote(name)}.", "Rename or remove one.")
        return names, ours

    def _data(self, row: _Row, names: list[str], ours: set[str]) -> dict[str, str]:
        raw, data = row.header.raw, {}
        line_end = raw[len(raw.rstrip("\r\n")) :] or "\n"
        for name, title, cell in zip(names, row.header.names, row.cells, strict=False):
            if name in ours:
                data[name] = self.file.decode(cell).replace(line_end, "\n")
            elif title or cell.strip():
                data[name] = self.file.glance(cell).replace(line_end, "\n")
        return data

    def _check(self, row: _Row) -> None:
        """A stray quote, separator or line break would shift text into the wrong field."""
        header = row.header
        if row.fault:
            raise row.fault
        fits = header.fits(row.cells)
        if verdict := swallowed(row.lines, row.cells, header):
            last = row.line + len(row.lines) - 1
            problem = f"A quote joins lines {row.line} to {last} into one row, but they look like separate rows."
            is_suspect = verdict is Swallowed.LIKELY or not self.file.file.began_in_format_1
            if is_suspect and not (fits and self._quotes_its_cells):
                raise BadRecord("stray quote", problem, _STRAY)
            if verdict is Swallowed.LIKELY:
                self.file.warn("A quote joins", lambda: f"{self.file.name}:{row.line}: {problem} {_STRAY}")
        if not fits:
            problem = f"The row has {len(row.cells):,} cells, but the header (line {header.line}) names {header.end:,}."
            title = f"If line {header.line} is a title, delete it. " * (not header.is_enough or header.spaced)
            raise BadRecord("wrong number of cells", problem, title + _QUOTING)

    @cached_property
    def _quotes_its_cells(self) -> bool:
        """What wrote such a table leaves no stray quotes, and one of its many cells may look like rows by chance."""
        with open_text(self.reading.file) as file, suppress(UserError):
            for row in _rows(file, self.reading, self.first):
                if isinstance(row, _Row) and row.header.fits(row.cells):
                    breaks = len(row.lines) > 1 or any(row.header.separator in cell for cell in row.cells)
                    if breaks and not swallowed(row.lines, row.cells, row.header):
                        return True
                if file.offset > _SAMPLE:
                    break
        return False


def _rows(file: TextFile, reading: Reading, header: Header) -> Iterator[_Row | Header]:
    """Each row below `header` that is not blank, and each further header."""
    headers = Headers(file, reading)
    lines: list[str] = []  # of the row that is being read
    doubtful: Header | None = None

    def feed() -> Iterator[str]:
        yield lines[0]
        while raw := file.readline():
            lines.append(raw)
            if file.offset - offset > records.MAX_RECORD_BYTES:
                raise too_large(f"{file.name}:{line}")
            yield raw

    def parsed() -> list[str]:
        try:
            return next(csv.reader(feed(), delimiter=header.separator, skipinitialspace=header.spaced, strict=True))
        except csv.Error as error:  # where the next row begins is now unknown, so this one cannot be skipped
            problem = "is never closed" if "end of data" in str(error) else "closes before its cell ends"
            raise UserError(f"{file.name}:{line}: A quote in this row {problem}.", _QUOTING) from None

    file.skip_to(header.line, header.offset)
    while True:
        line, offset = file.line, file.offset
        if not (raw := file.readline()):
            break
        lines = [raw]
        # A line that is no row of this table may be the header of another, so only an open quote is followed first.
        cells = parsed() if '"' in raw and raw.count('"') % 2 else None
        if line == header.line:
            kind, found = Kind.HEADER, headers.parse("".join(lines), line, offset, header.separator)
        else:
            kind, found = headers.judge(lines, line, offset, header)
        if kind is Kind.RUN_TOGETHER:
            problem = f"{file.name}:{line}: Another table's header begins in the middle of this line."
            raise UserError(problem, "Add a line break before it.")
        if kind is Kind.HEADER:
            _keep(file, doubtful)
            header, doubtful = found, None
            yield header
            continue
        cells = cells or parsed()
        if not any(cell.strip(" \t\x1a") for cell in cells):
            continue
        if doubtful and heads(doubtful, header, cells):
            raise _either(file, doubtful, header)
        _keep(file, doubtful)
        doubtful = found if kind is Kind.EITHER else None
        yield _Row(line, offset, file.offset - offset, lines, cells, header)
    _keep(file, doubtful)


def _keep(file: TextFile, line: Header | None) -> None:
    if line:
        said = f"{file.name}:{line.line}: {quote(file.glance(line.raw).strip())} is read as a row."
        file.warn("is read as a row", lambda: f"{said} If it is a header, begin a new file with it.")


def _either(file: TextFile, line: Header, header: Header) -> UserError:
    shown = quote(file.glance(line.raw).strip())
    return UserError(
        f"{file.name}:{line.line}: {shown} may be a header, or a row under the header in line {header.line}.",
        "If it is a header, begin a new file with it. If it is a row, move it to a JSONL file.",
    )


def _ends_in_a_sentence(rows: list[_Row]) -> bool:
    """Whether a space follows each comma in the last rows, as in a title, and in none of the rows before."""
    spaced = [len(one.cells) > 1 and all(cell.startswith(" ") for cell in one.cells[1:]) for one in rows]
    return spaced[-1] and not spaced[0] and spaced == sorted(spaced)


def _without_numbers(title: str) -> str:
    """The titles of two exports differ in a date or a page number."""
    return re.sub(r"\d+", "0", MARK.sub("", title)).strip(' \t\r\n,;|"')
