"""Words the warnings about what reading the records has left out or changed, from the `FieldUsage` of all of them."""

from collections.abc import Iterator, Mapping

from ulysft.config.schema import DataSettings
from ulysft.data.chat.examples import LOST_THINKING, SPLIT_CONVERSATIONS
from ulysft.data.field_usage import format_ignore_setting
from ulysft.data.sources.records import quote

MAX_LISTED_FIELDS = 50  # Some files use ids as keys, and so have any number of different fields.


def describe_reading(unused: Mapping[str, int], notes: Mapping[str, int], data: DataSettings) -> Iterator[str]:
    """Yield each warning. `unused` counts the records that have each unused field, and `notes` sums their notes.

    Any note besides SPLIT and LOST_THINKING is the name of a template option that was set to turn thinking on.
    """
    if unused:
        yield _describe_unused_fields(unused, data)
    for note, count in notes.items():
        if note == LOST_THINKING:
            yield (
                f"With data.turns=whole, the chat template loses the thinking of {_counted(count, 'turn')}. "
                "data.turns=auto learns each turn with its thinking, if the template has a place for it."
            )
        elif note != SPLIT_CONVERSATIONS:
            yield (
                f"The chat template has thinking off, so {note}=true was set for the "
                f"{_counted(count, 'conversation')} with thinking. Set it at inference too."
            )


def _describe_unused_fields(unused: Mapping[str, int], data: DataSettings) -> str:
    names = sorted(unused, key=lambda name: (-unused[name], name))[:MAX_LISTED_FIELDS]
    listing = ", ".join(f"{quote(name)} ({_counted(unused[name], 'record')})" for name in names)
    if len(unused) > len(names):
        listing += f", and {len(unused) - len(names):,} more"
    return (
        f"Unused fields: {listing}. If the model should see one, give it one of our names in data.columns, "
        f"or move it into the text. If not, set {format_ignore_setting([*data.ignore_fields, *names])}."
    )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}s" if count > 1 else f"{count} {noun}"
