"""Finds the header of a CSV or TSV table below any title lines, and recognizes it when it is repeated."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from ulysft.config.data_settings import RECORD_FIELDS
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.text import TextFile
from ulysft.data.sources.records import plain_name, quote
from ulysft.errors import UserError

MAX_TITLE_LINES = 30
BOM = re.compile("(\ufeff|\xef\xbb\xbf)+")  # Byte-order marks, decoded or as raw bytes.
# Each of these fields makes a record without any other.
STANDALONE_FIELDS = {"text", "messages", "conversations", "conversation", "input_ids", "token_ids"}
_MAX_HEADER_CHARS = 2**16
_MAX_NAME_CHARS = 200
_MAX_NAME_WORDS = 4
_COLUMN_NAME = re.compile(r"[^\W\d][\w.:/()]{0,40}(?<!\.)")
_SEPARATORS_TO_COMMAS = bytes.maketrans(b";\t|", b",,,")


class Header(NamedTuple):
    """A line that was parsed as a header. It may yet turn out to be a title or a row."""

    line: int
    offset: int
    raw: str
    separator: str
    cells: list[str]
    names: list[str]  # The `plain_name` of each cell.
    fields: dict[str, int]  # The column of each record field that the line names.
    is_spaced: bool  # Whether a space follows each separator, as in a sentence or a typed table.
    column_count: int  # The columns up to the last one that has a name.

    @property
    def name_count(self) -> int:
        return sum(1 for name in self.names if name)

    @property
    def has_enough_fields(self) -> bool:
        """Whether the fields that the line names could make a record."""
        return len(self.fields) > 1 or not STANDALONE_FIELDS.isdisjoint(self.fields)

    @property
    def has_only_column_names(self) -> bool:
        """Whether every cell is blank or could be a column's name: a few words, and not a sentence or a number."""
        return all(_COLUMN_NAME.fullmatch(name) and name.count("_") < _MAX_NAME_WORDS for name in self.names if name)

    def fits(self, cells: list[str]) -> bool:
        """Whether a row has a cell for each column, and nothing but blank cells after them."""
        if len(cells) <= self.column_count:
            return len(cells) == self.column_count
        return not any(cell.strip() for cell in cells[self.column_count :])


class HeaderParser:
    """Parses lines of one file as headers. It knows the record fields by the names that `data.columns` gives them."""

    def __init__(self, file: TextFile, reading: Reading) -> None:
        self._file = file
        self._separators = "\t,;|" if ".tsv" in reading.file.name.lower() else ",;\t|"  # The first breaks a tie.
        self._doubtful_rows: list[Header] = []  # These wait for `check_next_row`.
        self._has_warned = False
        self._field_by_name: dict[str, str] = {}
        self._field_words: set[bytes] = set()
        for name in (*RECORD_FIELDS, *reading.columns.renamed.values()):
            self._field_words.update(_rough_words(name))
            for field in reading.columns.find([name]):
                self._field_by_name[plain_name(name)] = field

    def find_header(self) -> tuple[Header | None, list[Header]]:
        """Read from the start of the file, and return its header and the title lines above it.

        The header is the first line that names enough fields for a record. A blank file has none.
        """
        titles: list[Header] = []
        lines = self._parse_nonblank_lines()
        for candidate in islice(lines, MAX_TITLE_LINES + 1):
            next_line = next(lines, None) if candidate.has_enough_fields else None
            if _is_row_of_earlier_table(candidate, titles, next_line):
                break
            if not candidate.has_enough_fields:
                titles.append(candidate)
                continue
            if next_line and _is_title_of(candidate, next_line):
                return next_line, [*titles, candidate]
            return candidate, titles
        if not titles:
            return None, []
        # The message about the records' format will show the names in the likeliest header.
        header = max(titles, key=lambda line: (line.column_count > 1, bool(line.fields)))
        return header, titles[: titles.index(header)]

    def parse_repeated_header(self, lines: list[str], line: int, offset: int, header: Header) -> Header | None:
        """Return the `lines` that were just read as a header if they name the columns of `header`, in any order.

        A row gives None. What may be another table's header stops the reading, since skipping just that line would
        put the cells below it into the wrong fields.
        """
        if self._file.offset - offset > _MAX_HEADER_CHARS or self._field_words.isdisjoint(_rough_words(lines[0])):
            return None
        raw = "".join(lines)
        candidate = self.parse(raw, line, offset, header.separator if header.separator in raw else self._separators)
        if any(cell.endswith(("\r", "\n")) for cell in candidate.cells):  # The lines end inside a quoted cell.
            return None
        if set(candidate.names) - {""} == set(header.names) - {""}:
            self._doubtful_rows.clear()
            return candidate

        if _is_row_followed_by_header(candidate, header):
            problem = f"{self._file.name}:{line}: The header of a second table begins in the middle of this line."
            raise UserError(problem, "Add a line break before that header.")
        if not _may_be_other_header(candidate, header):
            return None
        if not _is_row_with_one_field_name(candidate, header) or candidate.fields == header.fields:
            raise self._ambiguity_error(candidate, header)
        if candidate.fields.keys() == header.fields.keys():
            self._note_doubtful_row(candidate)
        return None

    def check_next_row(self, cells: list[str], line: int, header: Header) -> None:
        """Refuse a doubtful row above this one if the documents have moved to the column in which it says "text"."""
        if not self._doubtful_rows or self._doubtful_rows[0].line == line:
            return
        doubtful_row = self._doubtful_rows.pop(0)
        (old_column,) = header.fields.values()
        (new_column,) = doubtful_row.fields.values()
        if header.fits(cells) and len(cells[new_column].split()) > len(cells[old_column].split()):
            raise self._ambiguity_error(doubtful_row, header)

    def parse(self, raw: str, line: int, offset: int, separators: str) -> Header:
        """Parse a line with whichever of `separators` finds the most fields, or else the most cells."""
        bom = BOM.match(raw)
        text = raw[bom.end() :] if bom else raw
        candidates = []
        for separator in [separator for separator in separators if separator in text] or separators[0]:
            cells = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True), [])
            names = [plain_name(self._file.decode_leniently(cell[:_MAX_NAME_CHARS])) for cell in cells]
            fields = {
                self._field_by_name[name]: column for column, name in enumerate(names) if name in self._field_by_name
            }
            column_count = max((number for number, name in enumerate(names, 1) if name), default=0)
            is_spaced = _is_spaced(text, separator)
            candidates.append(Header(line, offset, raw, separator, cells, names, fields, is_spaced, column_count))
        best = max(candidates, key=lambda candidate: (len(candidate.fields), len(candidate.cells)))
        return best if len(best.cells) > 1 else best._replace(separator=separators[0])

    def _note_doubtful_row(self, row: Header) -> None:
        """Remember a row such as `text,hello` under `type,text`, which could also be the header of another table."""
        self._doubtful_rows.append(row)
        if not self._has_warned:
            self._has_warned = True
            self._file.source.warn(
                f"{self._cite(row)} is read as a row. If it is the header of a second table, move that table into a "
                "separate file."
            )

    def _ambiguity_error(self, candidate: Header, header: Header) -> UserError:
        return UserError(
            f"{self._cite(candidate)} looks like a second header line (the first is line {header.line}).",
            "If it is a header, move its table into a separate file. If it is a row, convert the file to JSONL.",
        )

    def _cite(self, candidate: Header) -> str:
        return f"{self._file.name}:{candidate.line}: {quote(self._file.decode_leniently(candidate.raw).strip())}"

    def _parse_nonblank_lines(self) -> Iterator[Header]:
        file = self._file
        while raw := file.readline():
            parsed = self.parse(raw[:_MAX_HEADER_CHARS], file.line - 1, file.offset - len(raw), self._separators)
            if parsed.name_count:
                yield parsed


def _is_title_of(candidate: Header, next_line: Header) -> bool:
    """Whether a line that names fields is only a title, as "Text" or "Prompt, completion and source" may be."""
    if candidate.is_spaced and not next_line.is_spaced and next_line.name_count > 1:
        return next_line.has_enough_fields and len(next_line.fields) >= len(candidate.fields)
    could_be_its_row = candidate.fits(next_line.cells)
    if next_line.fields.keys() == candidate.fields.keys():
        is_header = next_line.has_only_column_names and not _is_row_followed_by_header(next_line, candidate)
        return is_header and not could_be_its_row
    return len(next_line.fields) > len(candidate.fields) and (candidate.name_count == 1 or not could_be_its_row)


def _is_row_of_earlier_table(candidate: Header, earlier_lines: list[Header], next_line: Header | None) -> bool:
    """Whether a line with one field's name, such as `hello,text`, is a row under a header of unknown names."""
    if len(candidate.fields) != 1:
        return False
    if next_line and candidate.fits(next_line.cells):
        word_counts = [len(cell.split()) for cell in next_line.cells]
        (column,) = candidate.fields.values()
        if 2 * word_counts[column] > sum(word_counts):  # There is a document under that name, so it is a header.
            return False
    return any(
        line.separator == candidate.separator
        and (candidate.is_spaced or not line.is_spaced)  # A title's commas have spaces after them.
        and line.name_count >= max(2, candidate.name_count)
        and line.fits(candidate.cells)
        for line in earlier_lines
    )


def _is_row_followed_by_header(candidate: Header, header: Header) -> bool:
    """Whether a header begins inside the row's last cell, as when `cat` joins a file that lacks its last line break."""
    extra_names = candidate.names[header.column_count :]
    if not any(extra_names) or len(extra_names) != header.column_count - 1:
        return False
    last_cell = candidate.names[header.column_count - 1]
    # The header's first name is the one that the extra cells lack. It is blank for the index column of pandas.
    first_names = tuple(set(header.names) - {"", *extra_names}) or ("",)
    return len(first_names) == 1 and last_cell not in first_names and last_cell.rstrip('"').endswith(first_names)


def _may_be_other_header(candidate: Header, header: Header) -> bool:
    """Whether a line has all of the header's fields, or consists of column names with enough fields among them."""
    if len(header.fields) > 1 and candidate.fields.keys() >= header.fields.keys():
        return True
    return candidate.has_enough_fields and candidate.has_only_column_names


def _is_row_with_one_field_name(candidate: Header, header: Header) -> bool:
    """Whether a line is like any row except for one cell, as where a column of media types says "text"."""
    fits_table = candidate.separator == header.separator and header.fits(candidate.cells)
    return len(candidate.fields) == 1 and fits_table and not BOM.match(candidate.raw)


def _rough_words(text: str) -> list[bytes]:
    """Split a line at every separator. This is much coarser than parsing it, but fast enough for every row."""
    lowered = text.encode("ascii", "ignore").lower()
    return lowered.translate(_SEPARATORS_TO_COMMAS, b" _-\"'\r\n").split(b",")


def _is_spaced(text: str, separator: str) -> bool:
    """Whether each separator has a space after it and none before. If not, a cell's leading space is part of it."""
    cells = text.rstrip("\r\n").split(separator)
    has_spaces_after = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
    return has_spaces_after and not any(cell.endswith(" ") for cell in cells)
