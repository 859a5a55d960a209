"""Renders a conversation once, and searches the text for the assistant's turns, with no need for generation tags.

An assistant turn runs from the end of the template's opening, such as "<|im_start|>assistant\\n", through the next stop
token. This is how `data.turns=whole` always works, and a shortcut for long conversations otherwise.
"""

import re
from functools import lru_cache
from typing import Any

from ulysft.data.chat.template import ChatTemplate
from ulysft.data.chat.templated_conversation import TemplatedConversation
from ulysft.data.raw_examples import RawTextExample, Span
from ulysft.data.sources.records import BadRecord

# White space, quotes and backslashes are never masked, because a template may trim or escape them.
_MASKED_CHARACTER = re.compile(r"[^\s\"\\]")


def render_once(conversation: TemplatedConversation) -> RawTextExample:
    """Return the full rendering as one example. Raise BadRecord if the assistant's turns cannot be found in it."""
    template = conversation.template
    text = conversation.render()
    conversation.check_turns_are_rendered(text, 0, len(conversation.messages))
    searchable_text = _render_with_quotations_masked(conversation, text)

    last_message = conversation.messages[-1]
    if last_message["role"] == "assistant":
        searchable_text = template.end_at_stop_token(searchable_text, last_message)
        if template.stops_at_next_role:
            text = template.end_at_stop_token(text, last_message)

    spans = _find_assistant_turns(conversation, text, searchable_text)
    for index in conversation.learned_indexes:
        start, stop = spans[index]
        conversation.check_target(index, text[start:stop])
    return RawTextExample(text, [spans[index] for index in conversation.learned_indexes], templated=True)


def count_turns_that_lose_thinking(conversation: TemplatedConversation, example: RawTextExample) -> int:
    """Count the learned turns whose thinking is missing from a single rendering.

    Thinking also counts as lost if it follows the template's own empty block, where it would be learned as the answer.
    """
    template = conversation.template
    lost = 0
    for index, (start, stop) in zip(conversation.learned_indexes, example.answers or [], strict=True):
        if not conversation.texts[index].thinking:
            continue
        rendered_turn = example.own_text[max(0, start - len(template.generation_prompt)) : stop]
        if template.tags:
            first_block, closing_tag, _ = rendered_turn.partition(template.tags.close)
            rendered_turn = first_block + closing_tag
        if not conversation.holds_thinking(index, rendered_turn):
            lost += 1
    return lost


def _render_with_quotations_masked(conversation: TemplatedConversation, text: str) -> str:
    """Return a rendering as long as `text`, in which all openings and stop tokens are the template's own.

    A document may quote them. In that case the conversation is rendered again, with underscores in their place.
    """
    template = conversation.template
    control_texts = [template.answer_opening.strip(), template.stop_token, template.earlier_stop_token]
    pattern = _pattern_for_any(*filter(None, control_texts))
    messages = _mask(conversation.messages, pattern)
    options = _mask(conversation.options, pattern)
    if messages == conversation.messages and options == conversation.options:
        return text
    masked_text = template.render(messages, options)
    if len(masked_text) != len(text):
        raise _turns_not_found_error(template)
    return masked_text


def _mask(value: Any, pattern: re.Pattern[str]) -> Any:
    """Return a copy of nested lists and dicts, with each match of `pattern` overwritten by underscores."""
    if isinstance(value, str):
        return pattern.sub(lambda match: _MASKED_CHARACTER.sub("_", match[0]), value)
    if isinstance(value, dict):
        return {key: _mask(item, pattern) for key, item in value.items()}
    if isinstance(value, list):
        return [_mask(item, pattern) for item in value]
    return value


def _find_assistant_turns(conversation: TemplatedConversation, text: str, searchable_text: str) -> dict[int, Span]:
    """Return the span of each assistant turn, learned or not, by the turn's index."""
    template = conversation.template
    spans = {}
    search_from = 0
    call_stop_token = ""  # A turn that calls a tool may end in a different token, as Llama's <|eom_id|>.
    for index, turn in enumerate(conversation.turns):
        if turn.role != "assistant":
            continue
        stop_tokens = [template.stop_token, template.earlier_stop_token]
        if turn.tool_calls:
            call_stop_token = call_stop_token or _stop_token_as_last_turn(conversation, index)
            if call_stop_token:
                stop_tokens.append(call_stop_token)
        start = _find_start(conversation, index, text, searchable_text, search_from)
        stop_match = _find_stop_token(conversation, index, searchable_text, start, stop_tokens)
        spans[index] = (start, stop_match.end())
        search_from = stop_match.start()  # GLM's stop token is also the beginning of the next turn.

    # If the rendering has one more assistant turn than the conversation, the spans may belong to the wrong turns.
    extra_opening = searchable_text.find(template.answer_opening, search_from)
    if extra_opening >= 0 and template.stop_token in searchable_text[extra_opening + len(template.answer_opening) :]:
        raise _turns_not_found_error(template)
    return spans


def _stop_token_as_last_turn(conversation: TemplatedConversation, index: int) -> str:
    template = conversation.template
    up_to_turn = template.end_at_stop_token(conversation.render(index + 1), conversation.messages[index])
    return template.trailing_special_token(up_to_turn)


def _find_start(
    conversation: TemplatedConversation, index: int, text: str, searchable_text: str, search_from: int
) -> int:
    """Return the position at which the model's own writing begins, in the assistant's turn at `index`."""
    template = conversation.template
    follows_result = index > 0 and conversation.turns[index - 1].role == "tool"
    if follows_result and not template.opens_answer_after_results:
        context = conversation.render_context(index)  # There is no opening to search for.
        if text.startswith(context):
            return len(context)
    elif template.answer_opening.strip():
        position = searchable_text.find(template.answer_opening, search_from)
        if position >= 0:
            has_full_prompt = searchable_text.startswith(template.generation_prompt, position)
            return position + len(template.generation_prompt if has_full_prompt else template.answer_opening)
    raise _turns_not_found_error(template)


def _find_stop_token(
    conversation: TemplatedConversation, index: int, searchable_text: str, start: int, stop_tokens: list[str]
) -> re.Match[str]:
    """Return the match of the stop token that ends the assistant's turn at `index`."""
    turns = conversation.turns
    next_is_assistant = index + 1 < len(turns) and turns[index + 1].role == "assistant"
    for match in _pattern_for_any(*stop_tokens).finditer(searchable_text, start):
        # gpt-oss writes thinking as a separate message. The turn continues if another opening follows directly.
        if next_is_assistant or not searchable_text.startswith(conversation.template.answer_opening, match.end()):
            return match
    raise _turns_not_found_error(conversation.template)


def _turns_not_found_error(template: ChatTemplate) -> BadRecord:
    return template.record_error(
        "does not write these assistant turns one by one, so data.turns=whole cannot find them in the text",
        "Set data.turns=auto.",
    )


@lru_cache
def _pattern_for_any(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))
