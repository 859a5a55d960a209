"""Writes the results of `models.py` into the generated part of docs/reference/models.md."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference" / "models.md"
BEGIN = "<!-- `make models` generates the text from here to the next comment, from benchmarks/known_models.yaml. -->"
END = "<!-- The generated text ends here. -->"
_LINE_WIDTH = 120

# A model is `wrong` if it passes the start-up check and fails the harder one. It is `unchecked` if no config that is
# like its checkpoints could be checked.
Status = Literal["passes", "fp32 only", "refused", "wrong", "unchecked"]
_ANSWERS = {"passes": "Yes", "fp32 only": "With `train.precision=fp32`", "unchecked": "Not checked"}


class Result(NamedTuple):
    """The outcome of checking one config."""

    model_type: str
    text_model_type: str  # That of its language model. It differs from `model_type` in a multimodal model.
    status: Status
    reason: str = ""  # Why it does not simply pass, as a clause.
    name: str = ""  # Only a known model has a name and a note.
    note: str = ""

    @property
    def trains(self) -> bool:
        return self.status in ("passes", "fp32 only")


def render(results: Sequence[Result], transformers_version: str) -> str:
    """Return the table of the known models, followed by the lists of the other types."""
    known = [result for result in results if result.name]
    others = other_types(results)
    blocks = [
        "## Well-known models",
        _paragraph(
            f"These are the results of [the compatibility check](#the-compatibility-check) with Transformers "
            f"{transformers_version}. Each config is a reconstruction with the layers and features of the released "
            "checkpoint, and not a downloaded file. To check the real one, run `ulysft plan model.name=...`."
        ),
        "\n".join(["| Model | `model_type` | Trains | Notes |", "| --- | --- | --- | --- |", *map(_table_row, known)]),
        "## Other model types",
        _paragraph(
            f"Transformers has {len(others)} other types of causal and image-text-to-text model. They are checked with "
            "their default configs, without attention dropout. A checkpoint with other features may still be refused."
        ),
    ]
    introductions = {
        "passes": "These pass",
        "fp32 only": "These pass with `train.precision=fp32`",
        "unchecked": "These could not be checked, because their default configs are incomplete or lack a kind of layer",
    }
    for status, introduction in introductions.items():
        if model_types := [f"`{result.model_type}`" for result in others if result.status == status]:
            blocks.append(_paragraph(f"{introduction}: {', '.join(model_types)}."))
    blocks.append("The remaining types are not supported.")
    return "\n\n".join(blocks)


def other_types(results: Sequence[Result]) -> list[Result]:
    """Return the results of the default configs, except for the types that a known model stands for.

    A multimodal type's default config may lack a feature of its language model's checkpoints. So it counts as refused
    if all the known models with that language model are.
    """
    known = [result for result in results if result.name]
    known_text_types = {result.text_model_type for result in known}
    covered = known_text_types | {result.model_type for result in known}
    refused_text_types = known_text_types - {result.text_model_type for result in known if result.trains}
    return [
        result._replace(status="refused") if result.text_model_type in refused_text_types else result
        for result in results
        if result.model_type not in covered
    ]


def with_generated_text(page: str, text: str) -> str:
    """Return the page with `text` between its two markers. Raise a `ValueError` if it lacks one of them."""
    before, _, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{PAGE} must have the line {BEGIN}, and after it the line {END}")
    return f"{before}{BEGIN}\n\n{text}\n\n{END}{after}"


def _table_row(result: Result) -> str:
    reason = f"{result.reason[0].upper()}{result.reason[1:]}." if result.reason else ""
    notes = " ".join(f"{reason} {result.note if result.trains else ''}".split())
    notes = notes.replace("|", r"\|").replace("<", "&lt;")  # A reason may quote an exception.
    return f"| {result.name} | `{result.model_type}` | {_ANSWERS.get(result.status, 'No')} | {notes} |"


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
