"""Which lines of a table are headers: the first, below any titles, and those of tables that were joined to it."""

import csv
import io
import re
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice
from typing import NamedTuple

from ulysft.config.schema import FIELDS
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.text import TextFile
from ulysft.data.sources.records import plain_name

MAX_TITLE_LINES = 30
MAX_HEADER = 2**16  # characters
MARK = re.compile("(\ufeff|\xef\xbb\xbf)+")  # a byte-order mark, as text or as raw bytes
# These need no second field.
WHOLE_RECORDS = {"text", "messages", "conversations", "conversation", "input_ids", "token_ids"}
_NAME = re.compile(r"[^\W\d][\w.:/()]{0,40}(?<!\.)")
_AS_COMMAS = bytes.maketrans(b";\t|", b",,,")


class Header(NamedTuple):
    """A line, read as a header."""

    line: int
    offset: int
    raw: str
    separator: str
    cells: list[str]
    names: list[str]  # in plain spelling
    fields: dict[str, int]  # those of ours that it names, with their places
    spaced: bool
    end: int  # how many cells a row needs

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def is_enough(self) -> bool:
        """Whether its fields could make a record."""
        return len(self.fields) > 1 or bool(self.fields.keys() & WHOLE_RECORDS)

    def fits(self, cells: list[str]) -> bool:
        return len(cells) == self.end or (len(cells) > self.end and not any(map(str.strip, cells[self.end :])))


class Kind(Enum):
    ROW = auto()
    HEADER = auto()
    EITHER = auto()
    RUN_TOGETHER = auto()  # a row and a header, from a file that lacked its last line break


class Headers:
    def __init__(self, file: TextFile, reading: Reading) -> None:
        self.file = file
        self.separators = "\t,;|" if ".tsv" in reading.file.name.lower() else ",;\t|"
        names = (*FIELDS, *reading.columns.renamed.values())
        self.fields = {plain_name(name): ours for name in names for ours in reading.columns.find([name])}
        self.words = {word for name in names for word in _words(name)}

    def first(self) -> tuple[Header | None, list[Header]]:
        """The header and the titles above it. The file is left anywhere."""
        above: list[Header] = []
        for found in islice(lines := self._lines(), MAX_TITLE_LINES + 1):
            below = next(lines, None) if found.is_enough else None
            could_be_row = len(found.fields) == 1 and any(_could_be_under(title, found) for title in above)
            if could_be_row and not (below and _has_documents(found, below)):
                break  # a cell of the data, which happens to be a field's name
            if found.is_enough:
                return (below, [*above, found]) if below and _is_title_of(found, below) else (found, above)
            above.append(found)
        # The message about the record's shape then shows the names in the likeliest header.
        likeliest = max(above, key=lambda header: (header.end > 1, bool(header.fields)), default=None)
        return likeliest, above[: above.index(likeliest)] if likeliest else []

    def _lines(self) -> Iterator[Header]:
        file = self.file
        while raw := file.readline():
            found = self.parse(raw[:MAX_HEADER], file.line - 1, file.offset - len(raw), self.separators)
            if found.width:
                yield found

    def parse(self, raw: str, line: int, offset: int, separators: str) -> Header:
        """With the separator that finds most fields."""
        text, readings = raw[mark.end() if (mark := MARK.match(raw)) else 0 :], []
        for separator in [one for one in separators if one in text] or separators[0]:
            cells = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), [])
            names = [plain_name(self.file.glance(cell[:200])) for cell in cells]
            fields = {self.fields[name]: at for at, name in enumerate(names) if name in self.fields}
            spaced, end = _is_spaced(text, separator), max((at for at, name in enumerate(names, 1) if name), default=0)
            readings.append(Header(line, offset, raw, separator, cells, names, fields, spaced, end))
        best = max(readings, key=lambda header: (len(header.fields), len(header.cells)))
        return best if len(best.cells) > 1 else best._replace(separator=separators[0])

    def judge(self, lines: list[str], line: int, offset: int, current: Header) -> tuple[Kind, Header]:
        """What the `lines` that were just read below `current` are, and how they read as a header."""
        if self.file.offset - offset > MAX_HEADER or self.words.isdisjoint(_words(lines[0])):
            return Kind.ROW, current
        raw = "".join(lines)
        found = self.parse(raw, line, offset, current.separator if current.separator in raw else self.separators)
        is_cut = any(cell.endswith(("\r", "\n")) for cell in found.cells)  # inside a quoted cell
        return Kind.ROW if is_cut else _kind(found, current), found


def _kind(found: Header, current: Header) -> Kind:
    names, known = [name for name in found.names if name], set(current.names) - {""}
    same_fields = found.fields.keys() >= current.fields.keys()
    if set(names) == known:
        return Kind.HEADER
    fits = found.separator == current.separator and current.fits(found.cells)
    if not fits and _runs_together(found, current):
        return Kind.RUN_TOGETHER
    if fits and same_fields and len(current.fields) > 1:
        return Kind.HEADER
    if not found.is_enough or not all(_NAME.fullmatch(name) and name.count("_") < 4 for name in names):
        return Kind.ROW
    if MARK.match(found.raw):
        return Kind.HEADER
    if len(found.fields) == 1 and not same_fields:  # as "text" is, in a column of media types
        return Kind.ROW
    if not fits or len(found.fields) > 2:
        return Kind.HEADER
    telling = sum(name in known or at in found.fields.values() for at, name in enumerate(found.names))
    return Kind.EITHER if same_fields or 2 * telling >= len(names) else Kind.ROW


def heads(doubtful: Header, current: Header, cells: list[str]) -> bool:
    """Whether the next row's `cells` speak for a line of `Kind.EITHER` being a header."""
    if not current.fits(cells):
        return False
    if len(doubtful.fields) == 1 and doubtful.fields != current.fields:  # the documents would have moved with the name
        new, old = (cells[max(header.fields.values(), default=0)] for header in (doubtful, current))
        return len(new.split()) > len(old.split())
    return not all(cells[at].strip().isalpha() for at in current.fields.values())  # a list of words has such rows


def _runs_together(found: Header, current: Header) -> bool:
    last, *rest = found.names[current.end - 1 :] or [""]
    missing = set(current.names) - {"", *rest}
    glued = len(missing) == 1 and last not in missing and last.rstrip('"').endswith(min(missing))
    return glued and bool(rest) and len(rest) == current.end - 1


def _is_title_of(line: Header, below: Header) -> bool:
    """As "Text" or "Prompt, completion and source" may be, though they name our fields."""
    if line.spaced and not below.spaced and below.width > 1:
        return below.is_enough and len(below.fields) >= len(line.fields)
    return len(below.fields) > len(line.fields) and (line.width == 1 or not line.fits(below.cells))


def _has_documents(header: Header, row: Header) -> bool:
    """Whether the row has more words under the header's one field than in all its other cells."""
    words = [len(cell.split()) for cell in row.cells]
    return header.fits(row.cells) and 2 * words[max(header.fields.values())] > sum(words)


def _could_be_under(title: Header, found: Header) -> bool:
    """A title's commas have a space after them, as in any sentence."""
    alike = title.separator == found.separator and (found.spaced or not title.spaced)
    return alike and title.width >= max(2, found.width) and title.fits(found.cells)


def _words(text: str) -> list[bytes]:
    """Much coarser than a header's names, and fast enough for every row."""
    return text.encode("ascii", "ignore").lower().translate(_AS_COMMAS, b" _-\"'\r\n").split(b",")


def _is_spaced(header: str, separator: str) -> bool:
    """Whether a space follows each separator, as people type them. Otherwise a cell's first space is its own."""
    first, *others = header.rstrip("\r\n").split(separator)
    typed = bool(others) and all(name.startswith(" ") for name in others)
    return typed and not any(name.endswith(" ") for name in (first, *others))
