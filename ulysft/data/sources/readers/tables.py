"""CSV and TSV. Every cell is text, so `007` stays `007` and `NA` stays `NA`."""

import csv
from collections.abc import Iterator
from typing import Any, NamedTuple

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.text import TextFile, open_text
from ulysft.data.sources.records import BadRecord, Record, quote, too_large
from ulysft.errors import UserError

MAX_TITLE_LINES = 30
MAX_HEADER = 2**16  # characters
_QUOTING = 'Put a cell that holds a quote, a separator or a line break in "quotes", and double the quotes inside it.'


class _Header(NamedTuple):
    line: int
    offset: int
    separator: str
    names: list[str]
    known: int  # how many of the names are our fields
    line_end: str
    spaced: bool

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def read(reading: Reading) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_RECORD_BYTES))
    with open_text(reading.file) as file:
        header = _find_header(file, reading)
    if header is None:
        return
    with open_text(reading.file) as file:
        file.skip_to(header.line, header.offset)
        rows = _rows(file, header.separator, header.spaced)
        titles = next(rows)[2]
        names, wanted = _names(file, titles, header.line, reading)
        file.skip_to(reading.line, reading.offset)
        for line, offset, cells in rows:
            # Files that were joined with `cat` repeat their header, and its byte-order mark.
            if [cells[0].lstrip("\ufeff\xef\xbb\xbf"), *cells[1:]] == titles:
                continue
            data: dict[str, Any] | BadRecord
            try:
                _check_width(cells, names)
                texts = {at: file.decode(cells[at]).replace(header.line_end, "\n") for at in wanted}
                data = {name: texts.get(at, "") for at, name in enumerate(names) if name}
            except BadRecord as fault:
                data = fault
            yield Record(reading.number, line, offset, file.offset - offset, data)


def _rows(file: TextFile, separator: str, spaced: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Each row that is not blank, with the line and the offset at which it begins."""
    line, offset = file.line, file.offset

    def lines() -> Iterator[str]:
        while raw := file.readline():
            if file.offset - offset > records.MAX_RECORD_BYTES:
                raise too_large(f"{file.name}:{line}")
            yield raw

    reader = csv.reader(lines(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        line, offset = file.line, file.offset
        try:
            cells = next(reader, None)
        except csv.Error as error:  # where the next row begins is now unknown, so this one cannot be skipped
            problem = "is never closed" if "end of data" in str(error) else "closes before its cell ends"
            raise UserError(f"{file.name}:{line}: A quote in this row {problem}.", _QUOTING) from None
        if cells is None:
            return
        if any(cell.strip(" \t\x1a") for cell in cells):
            yield line, offset, cells


def _find_header(file: TextFile, reading: Reading) -> _Header | None:
    """The first line that names one of our fields, unless a line above it looks more like a header than a title."""
    separators = "\t,;|" if ".tsv" in reading.file.name.lower() else ",;\t|"
    above: list[_Header] = []
    while len(above) <= MAX_TITLE_LINES:
        line, offset = file.line, file.offset
        if not (raw := file.readline()):
            break
        end = raw[len(raw.rstrip("\r\n")) :] or "\n"
        readings = []
        for separator in separators:
            names = next(csv.reader([raw[:MAX_HEADER]], delimiter=separator, skipinitialspace=True), [])
            known, spaced = _count_known(file, names, reading), _is_spaced(raw[:MAX_HEADER], separator)
            readings.append(_Header(line, offset, separator, names, known, end, spaced))
        found = max(readings, key=lambda header: (header.known, len(header.names)))
        if not found.width:
            continue
        if above and above[-1].known:  # one word alone, such as Text, is a title if a fuller header follows
            return found if found.known > 1 else above[-1]
        if found.known > 1:
            return found
        if found.known and any(title.width >= max(2, found.width) for title in above):
            break  # a cell of the data, which happens to be a field's name
        if found.known and found.width > 1:
            return found
        above.append(found)
    if above and above[-1].known:
        return above[-1]
    # With none of our fields, the message about the record's shape shows the names in the likeliest header.
    return next((header for header in above if header.width > 1), above[0] if above else None)


def _count_known(file: TextFile, names: list[str], reading: Reading) -> int:
    try:
        return sum(bool(reading.columns.find([file.decode(name)])) for name in names[:1000] if len(name) < 200)
    except BadRecord:
        return 0


def _is_spaced(header: str, separator: str) -> bool:
    """Whether a space follows each separator, as people type them. Otherwise a cell's first space is its own."""
    first, *others = header.rstrip("\r\n").split(separator)
    typed = bool(others) and all(name.startswith(" ") for name in others)
    return typed and not any(name.endswith(" ") for name in (first, *others))


def _names(file: TextFile, titles: list[str], line: int, reading: Reading) -> tuple[list[str], list[int]]:
    """The columns' names, and the places of those that we read."""
    try:
        names = [file.decode(title).strip() for title in titles]
        ours = set(reading.columns.find(names).values())
    except BadRecord as fault:
        raise fault.at(f"{file.name}:{line}") from None
    for name in ours:
        if names.count(name) > 1:
            raise UserError(f"{file.name}:{line}: Two columns are named {quote(name)}.", "Rename or remove one.")
    return names, [at for at, name in enumerate(names) if name in ours]


def _check_width(cells: list[str], names: list[str]) -> None:
    """A stray separator or line break would shift text into the wrong field."""
    width = max(at for at, name in enumerate(names, 1) if name)
    if len(cells) < width or any(cell.strip() for cell in cells[width:]):
        problem = f"The row has {len(cells):,} cells, but the header names {width:,}."
        raise BadRecord("wrong number of cells", problem, _QUOTING)
