"""The formats of records that are a single field `text`."""

from ulysft.data.field_usage import Fields, FieldUsage
from ulysft.data.formats.prompts import PromptBuilder
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import as_answer, without_ending


def build_document(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a document whose every token is learned."""
    return [RawTextExample(as_answer(fields.pop("text"), "text"), None, is_document=True)]


def build_marked_text(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a text in which `data.marker` precedes each answer. If that setting is null, all of the text is learned.

    An answer runs up to the next `data.prompt_marker`, or to the end, and EOS is put after it. With the markers "Q:"
    and "A:", the text "Q: a A: b Q: c A: d" becomes "Q: a A:[ b </s>]Q: c A:[ d</s>]", where brackets are learned.
    """
    text = as_answer(fields.pop("text"), "text")
    eos = prompts.vocabulary.eos
    marker = prompts.data.marker
    prompt_marker = prompts.data.prompt_marker
    if marker is None:
        return [RawTextExample(without_ending(text, eos), None)]

    output = ""
    spans = []
    for number, exchange in enumerate(text.split(prompt_marker) if prompt_marker else [text]):
        if number and prompt_marker:
            output += prompt_marker
        question, has_marker, answer = exchange.rpartition(marker)
        if not has_marker:
            output += exchange
            continue
        if marker in question and not usage.began_in_format_1:
            raise _several_markers_error(marker, prompt_marker)
        output += question + marker
        answer_start = len(output)
        output += prompts.answer_without_eos(answer, "answer after the marker") + eos
        spans.append((answer_start, len(output)))

    if not spans:
        hint = (
            "Set data.marker to the words that come before each answer, or set data.marker=null to train on all of "
            "the text."
        )
        raise BadRecord("no marker", f"The text does not contain the answer marker {quote(marker)}.", hint)
    first_marker_start = spans[0][0] - len(marker)
    return [RawTextExample(output, spans, context=(0, first_marker_start))]


def _several_markers_error(marker: str, prompt_marker: str | None) -> BadRecord:
    if prompt_marker:
        problem = f"The text has the answer marker {quote(marker)} twice with no {quote(prompt_marker)} in between."
    else:
        problem = (
            f"The text has the answer marker {quote(marker)} several times, so it is not clear where each answer ends."
        )
    hint = (
        "Set data.prompt_marker to the words that begin each question. To train on the last answer only, write the "
        "record with the fields prompt and completion."
    )
    return BadRecord("several markers", problem, hint)
