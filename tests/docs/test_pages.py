"""The manual agrees with the code, and both use the field's usual words."""

import ast
import re
from pathlib import Path

import pytest

from doctools.generate import generated_pages
from ulysft.config.schema import SETTING_FIELDS

TOP = Path(__file__).parents[2]
PAGES = {
    path.relative_to(TOP).as_posix(): path.read_text()
    for pattern in ("*.md", "docs/**/*.md", "benchmarks/*.md", "examples/*.md", "tests/cuda/*.md")
    for path in TOP.glob(pattern)
}
# Each pattern is a private word of this project's, with the word that readers know.
PRIVATE_WORDS = {
    r"figures?": "metric, number",
    r"trunks?": "shared prefix",
    r"(an?|the|its|each|no|another|new|old) stores?": "token cache",
    r"(record|known)s? shapes?|shapes? of (a|the) record": "record format",
    r"the first rank": "rank 0",
    r"(?<!model )(?<!dataset )(?<!network )cards?": "GPU",
    r"(writes?|written|wrote) aside": "write to a temporary directory",
    r"(go|goes|going|went) on": "continue, resume",
    r"mend(s|ed)?": "fix",
    r"(gives?|gave) way|wins over": "is overridden by, overrides",
    r"(a|other) switch(es)?": "boolean",
}


def strings_in_the_source():
    """Yield the path and text of each string in the package, except docstrings that only programmers read."""
    for path in TOP.glob("ulysft/**/*.py"):
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield path.relative_to(TOP).as_posix(), node.value
    for path in TOP.glob("launchers/slurm/*"):
        yield path.relative_to(TOP).as_posix(), path.read_text()


def private_words_in(text):
    prose = re.sub(r"`[^`\n]+`", "", text)  # Keys and attributes that programs read keep their names.
    prose = " ".join(prose.split())
    return [
        f"{match[0]!r} (say: {usual_word})"
        for pattern, usual_word in PRIVATE_WORDS.items()
        for match in re.finditer(rf"(?<![\w.-])({pattern})\b", prose, re.IGNORECASE)
    ]


def test_no_page_and_no_message_has_a_private_word():
    assert len(private_words_in("The first rank mends the\nstore, but not `trunk` or the model card.")) == 3
    messages = [(path, text) for path, text in strings_in_the_source() if " " in text]
    # `ulysft prepare --json` gives programs this reason for a dropped record. Messages use other words for it.
    messages = [(path, text) for path, text in messages if text != "no known shape"]
    assert [f"{path}: {word}" for path, text in [*PAGES.items(), *messages] for word in private_words_in(text)] == []


@pytest.mark.parametrize("name", ["settings.md", "commands.md"])
def test_a_generated_page_is_up_to_date(name):
    path = TOP / "docs" / "reference" / name
    assert path.read_text() == generated_pages()[path], "Run `make docs`, and commit the result."


def test_each_setting_that_a_page_names_exists():
    sections = "|".join({key.partition(".")[0] for key in SETTING_FIELDS if "." in key})
    setting = re.compile(rf"(?<![\w./-])(?:{sections})\.[a-z_0-9]+\b(?=[`=])")
    named = {(path, key) for path, text in PAGES.items() for key in setting.findall(text)}
    file_name = re.compile(r".*\.(py|json|jsonl|csv|yaml|gguf|safetensors|txt|sbatch)")
    assert len(named) > len(SETTING_FIELDS)
    assert sorted(pair for pair in named if pair[1] not in SETTING_FIELDS and not file_name.fullmatch(pair[1])) == []


def test_troubleshooting_quotes_messages_that_exist():
    first_cells = re.findall(r"^\| (.*?) \|", PAGES["docs/guides/troubleshooting.md"], re.MULTILINE)
    quotes = [quote for cell in first_cells for quote in re.findall(r'"(.+?)"', re.sub(r"`.*?`", "", cell))]
    strings = "\0".join(text for _, text in strings_in_the_source())
    assert len(quotes) > 10 and [quote for quote in quotes if quote not in strings] == []
