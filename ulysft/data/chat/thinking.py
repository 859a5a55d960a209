"""The tags that set a model's thinking apart from its answer, such as <think> and </think>.

A generation prompt may end in some of these tags already, which is called its prefill. "<think>\\n" makes the model
think, and "<think>\\n\\n</think>\\n\\n" makes it answer directly. The model learns only what follows the prefill.
"""

import re
from functools import cache
from typing import NamedTuple

# The character before and the one after a tag that is merely a word in a sentence, as in "End with `</think>`."
_AROUND_A_MENTION = re.compile(r"""[ `'"(][ `'".,)]""")
_MAX_PREFILL_CHARACTERS = 64


class TurnText(NamedTuple):
    """A turn's text, with its thinking told apart from its answer."""

    answer: str
    thinking: str = ""
    inline_block: str = ""  # The thinking with its tags, as it stands in the text, if it is inline.


class ThinkingTags(NamedTuple):
    """The tags of one family of models, and the white space that those models write around them."""

    open: str
    close: str
    after_open: str = ""
    before_close: str = ""
    after_close: str = ""

    def wrap(self, thinking: str) -> str:
        """Return the block of thinking as the model would write it."""
        return self.open + self.after_open + thinking.strip("\n") + self.before_close + self.close + self.after_close

    def split(self, text: str) -> TurnText:
        """Split off the block of thinking that a text begins with. It may lack the opening tag, which a prompt wrote.

        "<think>Hm.</think>Yes." gives the answer "Yes.", the thinking "Hm." and the block "<think>Hm.</think>". A text
        that only speaks of the tags is all answer.
        """
        before_close, close, answer = text.partition(self.close)
        if not close:
            return TurnText(text)
        before_open, opened, thinking = before_close.partition(self.open)
        if opened:
            is_mention = bool(before_open.strip())
        else:
            thinking = before_close
            is_mention = bool(_AROUND_A_MENTION.fullmatch(before_close[-1:] + answer[:1]))
        if is_mention:
            return TurnText(text)
        return TurnText(answer, thinking.strip(), before_close + close)

    def count_unclosed(self, text: str) -> int:
        return max(0, text.count(self.open) - text.count(self.close))

    def find_prefill(self, prompt: str) -> str:
        """Return the tags and white space at the end of a generation prompt, or "" if it does not end in a tag."""
        match = _bare_tags_pattern(self, at_end=True).search(prompt, max(0, len(prompt) - _MAX_PREFILL_CHARACTERS))
        return match[0] if match else ""

    def without_empty_block(self, turn: str) -> str:
        """Return a rendered turn without the empty block of thinking that it begins with, if it has one."""
        stripped = turn.lstrip()
        match = _bare_tags_pattern(self, at_end=False).match(stripped)
        if match and self.close in match[0]:
            return stripped[match.end() :]
        return turn

    def continue_prefill(self, prefill: str, turn: str) -> str:
        """Return what the model writes after `prefill`, for a turn that the template renders in full as `turn`.

        After the prefill "<think>\\n", the turn "<think>\\nHm.</think>Yes." continues as "Hm.</think>Yes.", and the
        turn "Yes." as "</think>\\n\\nYes.".
        """
        if turn.startswith(prefill):
            return turn[len(prefill) :]
        if self.close in prefill:
            return self.without_empty_block(turn)
        stripped = turn.lstrip()
        if stripped.startswith(self.open):
            prefilled_space = prefill.removeprefix(self.open)
            return stripped.removeprefix(self.open).removeprefix(prefilled_space)
        if self.split(turn).inline_block:
            return turn
        # The prompt has opened a block. If it were left open, the answer would be learned as thinking.
        return self.close + self.after_close + turn


THINK = ThinkingTags("<think>", "</think>", after_open="\n", before_close="\n", after_close="\n\n")
_KNOWN_TAGS = (
    ThinkingTags("<|channel>thought", "<channel|>", after_open="\n", before_close="\n"),
    ThinkingTags("[THINK]", "[/THINK]"),
    THINK,
)


def find_tags(template_source: str) -> ThinkingTags | None:
    """Return the thinking tags that a chat template mentions, if any."""
    return next((tags for tags in _KNOWN_TAGS if tags.open in template_source or tags.close in template_source), None)


@cache
def _bare_tags_pattern(tags: ThinkingTags, *, at_end: bool) -> re.Pattern[str]:
    """Return a pattern for tags that hold no thinking: an empty block or either tag alone, and any space after it."""
    opening, closing = re.escape(tags.open), re.escape(tags.close)
    anchor = "$" if at_end else ""
    return re.compile(rf"(?:(?:{opening}\s*)?{closing}|{opening})\s*{anchor}")
