"""Reads a line that `ulysft generate` has written. It is a record in one of the usual formats, with further keys."""

from functools import lru_cache

from ulysft.data.field_usage import Fields, FieldUsage, parse_flag
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.records import CUT_OFF_ANSWER_REASON, EMPTY_GENERATION_REASON, BadRecord, quote
from ulysft.data.tokenization.vocabulary import Vocabulary

FORMAT_KEY = "generate_format"
FORMAT = 1
FUNCTION_VALUE_KEY = "reward"  # This holds what the user's reward function has returned for the answer.

_DESCRIPTIVE_KEYS = (
    *(FORMAT_KEY, "id", "set", "source", "part", "turn", "sample", "group", "tokens", "prompt_end", "tokenizer"),
    *("expected", "generated", "stopped", "exact_match", "token_f1", FUNCTION_VALUE_KEY),
    "score",  # `ulysft score --best` adds this.
)
_TEXT_KEYS = (
    *("system", "context", "question", "answer", "messages", "tools", "chat_template_kwargs"),
    *("prompt", "completion"),
)
_TOKEN_ID_KEYS = ("input_ids", "labels")


def record_in_answer_line(line: Fields, columns: Columns, vocabulary: Vocabulary, usage: FieldUsage) -> Fields:
    """Return the record that a line holds. Raise BadRecord if its answer is not a complete one."""
    if parse_flag(line[FORMAT_KEY]) != FORMAT:
        problem = f"The line has {FORMAT_KEY} {quote(line[FORMAT_KEY])}, but this version of ulysft reads {FORMAT}."
        raise BadRecord("no known shape", problem, "Use the version of ulysft that generated it.")
    if parse_flag(line.get("stopped")) == 0 and not usage.ignores("stopped"):
        raise BadRecord(CUT_OFF_ANSWER_REASON, "The answer was cut off before the model had ended it.", "")
    if not str(line.get("generated", "?")).strip() and not usage.allows_bad_answers:
        raise BadRecord(EMPTY_GENERATION_REASON, "The model ended its answer without writing anything.", "")

    skipped_keys: tuple[str, ...] = _DESCRIPTIVE_KEYS
    if line.get("tokenizer"):  # The text would not give the tokens that the model saw, so the line has those too.
        skipped_keys += _TEXT_KEYS if line["tokenizer"] == tokenizer_digest(vocabulary) else _TOKEN_ID_KEYS
    # The settings may be those of the data that was answered, whose data.columns do not describe this file.
    return {columns.renamed.get(key, key): value for key, value in line.items() if key not in skipped_keys}


@lru_cache(maxsize=2)
def tokenizer_digest(vocabulary: Vocabulary) -> str:
    return vocabulary.digest()
