"""Build long documents with questions from a folder of text files, or from Python's own reference manual.

    python examples/build_questions.py --pydoc --tokens 8000 --out data/pydoc.jsonl
    python examples/build_questions.py notes/ --tokenizer meta-llama/Llama-3.1-8B --tokens 131072 --out notes.jsonl

The files are joined in order of name and cut into documents. Each question quotes a phrase that occurs once in its
document, and asks for the words that follow it.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import sys
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

QUESTION = 'Which {count} words follow "{cue}" in the document?'
CUE_WORDS, ANSWER_WORDS = 6, 3
QUESTION_TOKENS = 48  # kept free for each question with its answer, besides the chat template's own tokens
SEAM_TOKENS = 6  # texts may tokenize a little differently once they are joined
LEAST_DOCUMENT_TOKENS = 64

_WORD = r"[^\W\d_]+(?:['\u2019-][^\W\d_]+)*"
# Running prose: plain words, single spaces or a line break between them. The answer stays on one line, so that it is
# in the document letter for letter.
_PROSE = re.compile(
    rf"(?<!\S)(?P<cue>(?:{_WORD},?(?: |\n *)){{{CUE_WORDS}}})"
    rf"(?P<answer>{_WORD}(?: {_WORD}){{{ANSWER_WORDS - 1}}})(?=[.,;:!?]?(?:\s|$))"
)


class Refused(Exception):
    """A mistake in the command or its files. The message says how to fix it."""


def read_text(path: Path, encoding: str | None) -> str:
    raw = path.read_bytes()
    found = encoding or json.detect_encoding(raw)
    try:
        text = raw.decode(found).removeprefix("\ufeff")
    except UnicodeError:
        raise Refused(f"it is not valid {found}; save it as UTF-8, or pass --encoding") from None
    if "\0" in text or text.startswith("%PDF-"):
        raise Refused("it is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_folder(folder: Path, patterns: list[str], out: Path, encoding: str | None) -> Iterator[str]:
    if not folder.is_dir():
        raise Refused(f"{folder} is not a folder. Pass a folder of text files, or --pydoc.")
    paths = sorted(
        path
        for path in folder.rglob("*")
        if any(fnmatch(path.name.lower(), pattern.lower()) for pattern in patterns)
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.is_file()
        and path.resolve() != out.resolve()
    )
    if not paths:
        raise Refused(f"{folder} has no file that matches {' or '.join(patterns)}. Choose files with --pattern.")
    for path in paths:
        try:
            yield read_text(path, encoding)
        except (Refused, OSError) as error:
            print(f"Skipping {path}: {error}.", file=sys.stderr)


def read_pydoc() -> Iterator[str]:
    from pydoc_data.topics import topics

    # Some topics are whole chapters that repeat the smaller ones.
    texts = sorted({text.strip() for text in topics.values()})
    yield from (text for text in texts if not any(text != other and text in other for other in texts))


def cut(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, tokens: int) -> Iterator[str]:
    """The texts end to end, as documents of at most `tokens` tokens that break between words."""
    pending, window = "", 6 * tokens
    for text in texts:
        pending = f"{pending}\n\n{text.strip()}".strip()
        while len(pending) > window:
            document = _longest_start(pending[:window], tokenizer, tokens)
            if len(document) == window:  # long tokens: look further ahead
                window *= 2
                continue
            yield document.rstrip()
            pending = pending[len(document) :].lstrip()
    while pending:
        document = _longest_start(pending, tokenizer, tokens)
        yield document.rstrip()
        pending = pending[len(document) :].lstrip()


def _longest_start(text: str, tokenizer: PreTrainedTokenizerBase, tokens: int) -> str:
    while True:
        spans = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)["offset_mapping"]
        if len(spans) <= tokens:
            return text
        stop = min(spans[tokens][0], len(text) - 1)
        between_words = max(text.rfind(" ", 0, stop + 1), text.rfind("\n", 0, stop + 1))
        text = text[: between_words if between_words > stop // 2 else stop]


def ask(document: str, tokenizer: PreTrainedTokenizerBase, rng: random.Random) -> Iterator[dict[str, str]]:
    """Questions in random order, each with one right answer."""
    flat = " ".join(document.split()).casefold()
    matches = list(_PROSE.finditer(document))
    rng.shuffle(matches)
    for match in matches:
        cue, answer = " ".join(match["cue"].split()), match["answer"]
        question = QUESTION.format(count=ANSWER_WORDS, cue=cue)
        telling = len(answer.split()[-1]) > 3  # an answer that ends in "of the" could be guessed
        if telling and flat.count(cue.casefold()) == 1 and _count(tokenizer, f"{question} {answer}") <= QUESTION_TOKENS:
            yield {"question": question, "answer": answer}


def document_tokens(tokenizer: PreTrainedTokenizerBase, row: int, questions: int) -> int:
    """What a row has left for the document, after its questions and the words that frame each one."""
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": "."}, {"role": "assistant", "content": "."}]
        frame = _count(tokenizer, str(tokenizer.apply_chat_template(turns, tokenize=False)))
    else:
        frame = _count(tokenizer, "\n\n\n\n### Answer: ") + 2  # BOS and EOS
    kept = questions * (frame + QUESTION_TOKENS + SEAM_TOKENS)
    if row - kept < LEAST_DOCUMENT_TOKENS:
        raise Refused(
            f"--tokens {row} leaves no room for a document beside {questions} questions. "
            f"Raise --tokens to at least {kept + LEAST_DOCUMENT_TOKENS}, or lower --questions."
        )
    return row - kept


def records(texts: Iterable[str], tokenizer: PreTrainedTokenizerBase, args: argparse.Namespace) -> Iterator[dict]:
    rng = random.Random(args.seed)
    for document in cut(texts, tokenizer, document_tokens(tokenizer, args.tokens, args.questions)):
        if qa := list(islice(ask(document, tokenizer, rng), args.questions)):
            yield {"context": document} | (qa[0] if args.questions == 1 else {"qa": qa})
        else:
            print(f"Skipping the document that begins {document[:40]!r}: no prose to ask about.", file=sys.stderr)


def build(args: argparse.Namespace) -> str:
    if args.out.exists() and not args.overwrite:
        raise Refused(f"{args.out} already exists. Pass --overwrite to replace it.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    except (OSError, ValueError) as error:
        raise Refused(f"Cannot load --tokenizer {args.tokenizer}: {str(error).splitlines()[0]}") from None
    texts = read_pydoc() if args.pydoc else read_folder(args.folder, args.pattern, args.out, args.encoding)
    made = list(islice(records(texts, tokenizer, args), args.documents))
    if not made:
        raise Refused(f"Found no prose to ask about. A question needs {CUE_WORDS + ANSWER_WORDS} consecutive words.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in made)
    questions = sum(len(record.get("qa", [record])) for record in made)
    return f"Wrote {len(made):,} documents and {questions:,} questions to {args.out}, for data.seq_len={args.tokens}."


def _count(tokenizer: PreTrainedTokenizerBase, text: str) -> int:
    return len(tokenizer.encode(text, add_special_tokens=False))


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _codec(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding that Python knows, such as cp1252") from None
    return name


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", nargs="?", type=Path, help="a folder of text files, including its subfolders")
    source.add_argument("--pydoc", action="store_true", help="use the reference manual that comes with Python")
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSONL file to write")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add(
        "--pattern",
        nargs="+",
        default=["*.txt", "*.md", "*.rst"],
        help="the names of the files to read (default: *.txt *.md *.rst)",
    )
    add("--encoding", type=_codec, help="the files' encoding, such as cp1252 (default: UTF-8, UTF-16 or UTF-32)")
    add(
        "--tokenizer",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="the Hub id or folder of the tokenizer that measures the lengths (default: %(default)s)",
    )
    add("--tokens", type=_positive, default=8000, help="the tokens in a document with its questions (default: 8000)")
    add(
        "--questions",
        type=_positive,
        default=4,
        help="the questions per document; with 1, a record has question and answer fields in place of qa (default: 4)",
    )
    add("--documents", type=_positive, help="the maximum number of documents (default: use all the text)")
    add("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        print(build(args))
    except (Refused, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
