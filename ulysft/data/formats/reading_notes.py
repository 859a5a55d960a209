"""Tells the user what reading the records has left out, from the accounts of all of them."""

from collections.abc import Iterator, Mapping

from ulysft.config.schema import DataSettings
from ulysft.data.chat.turns import LOST_THINKING, SPLIT
from ulysft.data.field_usage import ignore_setting
from ulysft.data.sources.records import quote

MOST_NAMED = 50  # some files use ids as keys


def describe_reading(unused: Mapping[str, int], notes: Mapping[str, int], data: DataSettings) -> Iterator[str]:
    if unused:
        names = sorted(unused, key=lambda name: (-unused[name], name))[:MOST_NAMED]
        listed = ", ".join(f"{quote(name)} ({unused[name]:,} record{'s' * (unused[name] > 1)})" for name in names)
        more = f", and {len(unused) - len(names):,} more" * (len(unused) > len(names))
        yield (
            f"Unused fields: {listed}{more}. If the model should see one, give it one of our names in data.columns, "
            f"or move it into the text. If not, set {ignore_setting([*data.ignore_fields, *names])}."
        )
    for note, count in notes.items():
        if note == LOST_THINKING:
            yield (
                f"With data.turns=whole, the chat template loses the thinking of {count:,} turn{'s' * (count > 1)}. "
                "data.turns=auto learns each turn with its thinking, if the template has a place for it."
            )
        elif note != SPLIT:
            yield (
                f"The chat template has thinking off, so {note}=true was set for the {count:,} "
                f"conversation{'s' * (count > 1)} with thinking. Set it at inference too."
            )
