"""The tags that set thinking apart from an answer, and how a turn continues a prompt that has written some of them."""

import re
from functools import cache
from typing import NamedTuple

_MENTION = re.compile(r"""[ `'"(][ `'".,)]""")  # the characters on both sides of a tag that is a word of a sentence


class Tags(NamedTuple):
    open: str
    close: str
    # The white space that the family's models write: after `open`, before `close`, and after it.
    spaces: tuple[str, str, str] = ("", "", "")

    def around(self, thinking: str) -> str:
        first, before, after = self.spaces
        return self.open + first + thinking.strip("\n") + before + self.close + after

    def split(self, text: str) -> tuple[str, str, str]:
        """The block that opens a text, the thinking in it, and the answer. A prompt may have written `open`."""
        thinking, close, answer = text.partition(self.close)
        before, opened, inside = thinking.partition(self.open)
        in_a_sentence = before.strip() if opened else _MENTION.fullmatch(thinking[-1:] + answer[:1])
        if not close or in_a_sentence:  # no block, or an answer that speaks of one
            return "", "", text
        return thinking + close, (inside if opened else thinking).strip(), answer

    def unclosed(self, text: str) -> int:
        return max(0, text.count(self.open) - text.count(self.close))

    def prefill(self, prompt: str) -> str:
        """The tags at the end of a generation prompt."""
        found = _empty_block(self, "$").search(prompt, max(0, len(prompt) - 64))
        return found[0] if found else ""

    def without_empty_block(self, turn: str) -> str:
        found = _empty_block(self, "").match(bare := turn.lstrip())
        return bare[found.end() :] if found and self.close in found[0] else turn

    def continued(self, prefill: str, turn: str) -> str:
        """What a model writes after `prefill`, for a turn that the template writes whole as `turn`."""
        if turn.startswith(prefill):
            return turn[len(prefill) :]
        if self.close in prefill:
            return self.without_empty_block(turn)
        if (bare := turn.lstrip()).startswith(self.open):
            return bare.removeprefix(self.open).removeprefix(prefill.removeprefix(self.open))
        if self.split(turn)[0]:
            return turn
        # Left open, the block would hold the answer.
        return self.close + self.spaces[2] + turn


THINK = Tags("<think>", "</think>", ("\n", "\n", "\n\n"))
_KNOWN = (Tags("<|channel>thought", "<channel|>", ("\n", "\n", "")), Tags("[THINK]", "[/THINK]"), THINK)


def tags_in(template: str) -> Tags | None:
    return next((tags for tags in _KNOWN if tags.open in template or tags.close in template), None)


@cache
def _empty_block(tags: Tags, ending: str) -> re.Pattern[str]:
    opening, closing = re.escape(tags.open), re.escape(tags.close)
    return re.compile(rf"(?:(?:{opening}\s*)?{closing}|{opening})\s*{ending}")
