"""Words the warnings about what reading the records has left out or changed, from the `FieldUsage` of all of them."""

from collections.abc import Iterator, Mapping

from ulysft.config.data_settings import DataSettings
from ulysft.data.chat.examples import LOST_THINKING, SPLIT_CONVERSATIONS
from ulysft.data.field_usage import format_ignore_setting
from ulysft.data.sources.records import quote
from ulysft.units import format_count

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
                f"With data.turns=whole, the chat template loses the thinking of {format_count(count, 'turn')}. Set "
                "data.turns=auto to train on each turn with its thinking, if the template supports thinking."
            )
        elif note != SPLIT_CONVERSATIONS:
            yield (
                f"The chat template has thinking off by default, so {note}=true was set for the "
                f"{format_count(count, 'conversation')} with thinking. Set {note}=true at inference too."
            )


def _describe_unused_fields(unused: Mapping[str, int], data: DataSettings) -> str:
    names = sorted(unused, key=lambda name: (-unused[name], name))[:MAX_LISTED_FIELDS]
    listing = ", ".join(f"{quote(name)} ({format_count(unused[name], 'record')})" for name in names)
    if len(unused) > len(names):
        listing += f", and {len(unused) - len(names):,} more"
    return (
        f"Unused fields: {listing}. The model does not see these fields. To use one, map it to a known field with "
        f"data.columns. To silence this warning, set {format_ignore_setting([*data.ignore_fields, *names])}."
    )
