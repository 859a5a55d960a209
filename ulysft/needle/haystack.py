"""The text in which the needles are hidden: the bundled prose, or the user's own documents."""

import random
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from ulysft.config import Config
from ulysft.data.field_usage import FieldUsage
from ulysft.data.formats.prompts import pop_context
from ulysft.data.sources.documents import AsDocuments
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.find import source_options
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import EXPECTED_DROP_REASONS, BadRecord, Record, parse_json, quote
from ulysft.data.sources.remote import Listings
from ulysft.data.sources.selection import OutputFolders
from ulysft.data.sources.values import as_text, require_unicode
from ulysft.errors import UserError
from ulysft.needle.prose import generate_prose
from ulysft.redaction import public_url

# A first guess at the characters of a token. If they turn out to be too few, twice as many are tokenized.
_CHARACTERS_PER_TOKEN = 5
# A passage comes from the beginning of the user's text, which is read only this far for each token of the passage.
_READ_CHARACTERS_PER_TOKEN = 256
_MAX_READ_CHARACTERS = 2**28
_SENTENCE_END = re.compile(r"[.!?](?=\s)|[\u3002\uff01\uff1f]|\S(?=\n)")


class Passage(NamedTuple):
    text: str
    token_starts: list[int]  # The character at which each of its tokens begins.


class Haystack:
    """Draws passages of a given number of tokens. No part of the user's text occurs twice in one passage."""

    def __init__(self, source: str | None, config: Config, tokenizer: Tokenizer, longest: int) -> None:
        """Read as much of `source` as passages of `longest` tokens need. Without a source, the text is generated."""
        self._source = source
        self._tokenizer = tokenizer
        self._text = ""
        if source is not None:
            text = _read_text(source, config, _characters_to_read(longest))
            self._text = _without_special_tokens(text, tokenizer)

    def draw(self, rng: random.Random, tokens: int) -> Passage:
        characters = _CHARACTERS_PER_TOKEN * tokens
        while True:
            text = self._draw_text(rng, characters, tokens)
            offsets = self._tokenizer.encode(text, add_special_tokens=False).offsets
            if len(offsets) >= tokens:
                return Passage(text[: offsets[tokens - 1][1]], [start for start, _ in offsets[:tokens]])
            if len(text) < characters:
                raise UserError(
                    f"--haystack {public_url(str(self._source))} has only {len(offsets):,} tokens of text, but a "
                    f"document of the grid needs {tokens:,}.",
                    "Add documents, ask for shorter --lengths, or leave out --haystack to use the bundled text.",
                )
            characters *= 2

    def _draw_text(self, rng: random.Random, characters: int, tokens: int) -> str:
        """Return text from a random sentence on. It has fewer than `characters` only if there are no more."""
        if self._source is None:
            return generate_prose(rng, characters)
        # With this limit, a length gets the same passages whichever other lengths the grid has.
        text = self._text[: _characters_to_read(tokens)]
        sentence_end = _SENTENCE_END.search(text, rng.randint(0, len(text)))
        start = sentence_end.end() if sentence_end else 0
        return f"{text[start:]}\n\n{text[:start]}".strip()[:characters]


def sentence_ends(text: str) -> list[int]:
    """Return the index of the character after each sentence or line."""
    return [match.end() for match in _SENTENCE_END.finditer(text)]


def _characters_to_read(tokens: int) -> int:
    return min(_READ_CHARACTERS_PER_TOKEN * tokens, _MAX_READ_CHARACTERS)


def _without_special_tokens(text: str, tokenizer: Tokenizer) -> str:
    """Blank out text such as <|im_end|>, which would be tokenized as that token, and end the user's turn."""
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.special:
            text = text.replace(token.content, " " * len(token.content))
    return text


def _read_text(source: str, config: Config, characters: int) -> str:
    """Join a source's first documents, until they have this many characters. A repeated document counts once."""
    documents: dict[str, None] = {}
    files = _list_files(source, config)
    with closing(read_records(files)) as records:
        for document in _documents_of(records, files):
            if document and document not in documents:
                documents[document] = None
                characters -= len(document)
            if characters <= 0:
                break
    return "\n\n".join(documents)


def _list_files(source: str, config: Config) -> list[SourceFile]:
    data = config.data.model_copy(update={"transform": None})  # A run's transform is made for that run's records.
    listings = Listings(OutputFolders(Path(config.output_dir), data.cache_root()))
    as_documents: AsDocuments = "unless it holds records" if data.documents == "auto" else "always"
    try:
        listing = listings.list_source(source, "eval", as_documents, for_token_cache=False)
    except UserError as error:  # The lister takes every source for a setting.
        problem, hint = (re.sub(r"data\.eval[= ]", "--haystack ", text) for text in (error.problem, error.hint))
        raise UserError(problem, hint) from None
    options = source_options(data, config)
    return [replace(file, options=options, encoding=data.encoding) for file in listing.files]


def _documents_of(records: Iterator[Record], files: list[SourceFile]) -> Iterator[str]:
    for record in records:
        file = files[record.file]
        try:
            yield _text_of(record, file)
        except BadRecord as fault:
            if fault.reason not in EXPECTED_DROP_REASONS and file.options.data.bad_records == "error":
                raise fault.to_user_error(file.record_location(record.line)) from None


def _text_of(record: Record, file: SourceFile) -> str:
    """Return a record's field `text`, or else its `context`."""
    content = parse_json(record.data) if isinstance(record.data, str) else record.data
    if isinstance(content, BadRecord):
        raise content
    columns = file.options.columns
    fields = columns.pick(columns.flatten(content)) if isinstance(content, dict) else {}
    if "text" not in fields and "context" not in fields:
        problem = f"The record of --haystack is {quote(content)}, which has neither a field text nor a field context."
        raise BadRecord("no known shape", problem, "Set data.columns.text to the field that holds the document.")
    text = as_text(fields["text"], "text") if "text" in fields else pop_context(fields, FieldUsage())
    require_unicode(text)
    return text.strip()
