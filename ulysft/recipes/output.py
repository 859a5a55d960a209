"""Writes the result of an import: the settings with their comments, or the refusal.

Only the names of left-out keys are shown, and never their values, which may be secret.
"""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ulysft.config.loading import dump_settings
from ulysft.config.schema import SETTING_FIELDS
from ulysft.errors import UserError
from ulysft.recipes.translation import Translation
from ulysft.redaction import redact
from ulysft.units import format_count

_LINE_WIDTH = 120


def to_commented_yaml(translation: Translation) -> str:
    """Return the settings as YAML, followed by comments on everything that was not carried over exactly."""
    trainer = translation.trainer
    title = _comment(f"`ulysft import` made these settings from the {trainer} recipe {translation.path}.")
    ignored = {key: refusal.reason for key, refusal in translation.refusals.items()}
    defaults = ", ".join(setting for setting in SETTING_FIELDS if setting in translation.defaults)
    paragraphs = [
        title + dump_settings(_nested(translation.settings)),
        _comment(f"These settings are not in the recipe, and have {trainer}'s defaults: {defaults}.")
        if defaults
        else "",
        _comment_list(f"How the run differs from {trainer}'s:", translation.differences),
        _comment_list("Left out with --ignore, which may change what is learned:", _group_by_reason(ignored)),
        _comment_list("Left out:", _group_by_reason(translation.left_out)),
    ]
    return "\n".join(paragraph for paragraph in paragraphs if paragraph)


def refusal_error(translation: Translation) -> UserError:
    """Return the error that lists every refused key, except those that the user ignores."""
    refusals = {key: refusal for key, refusal in translation.refusals.items() if key not in translation.ignored_keys}
    lines = [f"{translation.path} cannot be imported because of {format_count(len(refusals), 'key')}:"]
    lines += [f"  {key}: {refusal.reason} {refusal.fix}" for key, refusal in refusals.items()]
    options = " ".join(f"--ignore {shlex.quote(key)}" for key in refusals)
    hint = f"To import the recipe anyway, and accept that the model may learn something different, add: {options}"
    return UserError("".join(f"{_printable(line)}\n" for line in lines), _printable(hint))


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Put dotted settings into their sections, in the order of the reference page."""
    nested: dict[str, Any] = {}
    for setting in SETTING_FIELDS:
        if setting in settings:
            section_name, _, name = setting.rpartition(".")
            section = nested.setdefault(section_name, {}) if section_name else nested
            section[name] = settings[setting]
    return nested


def _group_by_reason(reasons: dict[str, str]) -> list[str]:
    keys_by_reason = defaultdict(list)
    for key, reason in reasons.items():
        keys_by_reason[reason].append(key)
    return [f"{', '.join(keys)}: {reason}" for reason, keys in keys_by_reason.items()]


def _comment_list(heading: str, items: Iterable[str]) -> str:
    bullets = "".join(_comment(item, first_prefix="# - ", prefix="#   ") for item in items)
    return _comment(heading) + bullets if bullets else ""


def _comment(text: str, first_prefix: str = "# ", prefix: str = "# ") -> str:
    lines = textwrap.wrap(
        _printable(redact(text)),
        _LINE_WIDTH,
        initial_indent=first_prefix,
        subsequent_indent=prefix,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return "".join(f"{line}\n" for line in lines)


def _printable(text: str) -> str:
    """Escape line breaks, which would end a comment, and the characters that YAML forbids or a terminal obeys."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
