"""Makes a conversation's examples. Each assistant turn is learned once, after the context that inference would give it.

Most conversations make one example. Some templates rewrite earlier turns, though. Qwen3's drops their thinking, so no
single text holds both answers as the model writes them, and there are two examples (the learned spans in brackets):

    Question 1 [<think>...</think> Answer 1]
    Question 1 Answer 1 Question 2 [<think>...</think> Answer 2]

`_join_rendered_turns` is the definition: it renders the context of every turn, and joins the turns that one text can
hold. That takes quadratic time, so there are three shortcuts, each taken only where it is seen to give the same:

1. A plain conversation is matched against the layout of a probe (`plain_conversations.py`).
2. A long one is rendered once, and searched for its turns (`single_rendering.py`), as always for `data.turns=whole`.
3. If the template rewrites the turns of a long one, it is given a few rounds at a time (`long_conversations.py`).
"""

import json
from collections.abc import Callable
from contextlib import suppress

from ulysft.data.chat.adapters.hermes import without_hermes_tags
from ulysft.data.chat.conversation import Turn
from ulysft.data.chat.long_conversations import ExcerptRenderer
from ulysft.data.chat.plain_conversations import TurnLayout, make_probe, probe_roles
from ulysft.data.chat.renderer import TemplateOptions
from ulysft.data.chat.single_rendering import count_turns_that_lose_thinking, render_once
from ulysft.data.chat.template import ChatTemplate
from ulysft.data.chat.templated_conversation import RenderedTurn, TemplatedConversation
from ulysft.data.chat.thinking import THINK
from ulysft.data.field_usage import FieldUsage
from ulysft.data.raw_examples import RawTextExample, Span, find_span
from ulysft.data.sources.records import BadRecord

# Keys of `FieldUsage.notes`. They count the conversations that make several examples, and the turns that lose thinking.
SPLIT_CONVERSATIONS = "split"
LOST_THINKING = "lost_thinking"

# Up to this many learned turns, checking a sample of them would save little over rendering them all.
MAX_TURNS_RENDERED_ONE_BY_ONE = 6
# The cache needs a limit, because each record may have template options of its own.
MAX_CACHED_LAYOUTS = 1000


class ChatExampleBuilder:
    """Makes raw examples of conversations under one chat template.

    `as_written` is `data.turns=whole`. With `find_context`, each example also gets the span that may be trimmed.
    """

    def __init__(self, template: ChatTemplate, *, as_written: bool, find_context: bool) -> None:
        self.template = template
        self.as_written = as_written
        self.find_context = find_context
        self._layouts: dict[tuple[tuple[str, ...], str], TurnLayout | None] = {}  # By roles and template options.

    def build_examples(
        self, turns: list[Turn], options: TemplateOptions, usage: FieldUsage, trimmable_text: str = ""
    ) -> list[RawTextExample]:
        """Return the examples that together learn each of the learned turns once, in the order of those turns.

        `trimmable_text` is the context that may be trimmed. By default it is the longest text before the first answer.
        """
        if not any(turn.role == "assistant" and turn.learned for turn in turns):
            raise BadRecord(
                "nothing supervised",
                "The conversation has no assistant turn to train on.",
                "Add an assistant turn, or remove the record.",
            )
        plain_example = self._try_plain_layout(turns, options)
        examples = [plain_example] if plain_example else self._render_examples(turns, options, usage)
        if self.find_context:
            return [_with_context_span(example, turns, trimmable_text) for example in examples]
        return examples

    def build_scored_example(self, turns: list[Turn], options: TemplateOptions, usage: FieldUsage) -> RawTextExample:
        """Return the conversation as a reward model reads it, with no learned spans. Its last turn keeps thinking."""
        conversation = self._apply_template(turns, options, usage)
        turns = conversation.turns
        text = conversation.render()
        conversation.check_tools_are_rendered()
        conversation.check_turns_are_rendered(text, 0, len(turns))

        last_thinking = conversation.texts[-1].thinking
        if last_thinking and self.as_written:
            usage.notes[LOST_THINKING] += 0 if last_thinking in text else 1
        elif last_thinking:
            context, target = conversation.render_turn(len(turns) - 1)
            if self.template.end_at_stop_token(text, conversation.messages[-1]) != context + target:
                text = context + target
        example = RawTextExample(text, [], templated=True)
        return _with_context_span(example, turns) if self.find_context else example

    def common_options(
        self, conversations: list[list[Turn]], options: TemplateOptions, usage: FieldUsage
    ) -> TemplateOptions:
        """Return the options for all answers to one prompt. If one of them needs thinking turned on, all get it."""
        if not self.template.options_for_thinking:
            return options
        return max((self._apply_template(turns, options, usage).options for turns in conversations), key=len)

    def rewrites_earlier_turns(self) -> bool:
        """Return whether some conversations make several examples, as those with thinking do under Qwen3's template."""
        for answer in ("Probe", THINK.wrap("Probe thought") + "Probe"):
            turns = [Turn("user", "Asked"), Turn("assistant", answer), Turn("user", "Again"), Turn("assistant", answer)]
            with suppress(BadRecord):
                if len(self._render_examples(turns, {}, FieldUsage())) > 1:
                    return True
        return False

    def _apply_template(self, turns: list[Turn], options: TemplateOptions, usage: FieldUsage) -> TemplatedConversation:
        for turn in turns:
            options = turn.template_options | options
        turns = [turn for turn in turns if turn.text or not turn.template_options]
        if not usage.began_in_format_1:
            turns, options = without_hermes_tags(turns, options, self.template.source, usage)
        return TemplatedConversation(self.template, turns, options, usage, as_written=self.as_written)

    def _render_examples(self, turns: list[Turn], options: TemplateOptions, usage: FieldUsage) -> list[RawTextExample]:
        """Make the examples of any conversation, plain or not."""
        conversation = self._apply_template(turns, options, usage)
        conversation.check_tools_are_rendered()
        if self.as_written:
            example = render_once(conversation)
            usage.notes[LOST_THINKING] += count_turns_that_lose_thinking(conversation, example)
            return [example]
        examples = (
            _try_single_rendering(conversation)
            or _try_excerpts(conversation)
            or _join_rendered_turns(conversation, conversation.render_turn)
        )
        usage.notes[SPLIT_CONVERSATIONS] += 1 if len(examples) > 1 else 0
        return examples

    def _try_plain_layout(self, turns: list[Turn], options: TemplateOptions) -> RawTextExample | None:
        """Return the one example of a plain conversation, or None if this shortcut does not apply."""
        if "tools" in options:
            return None
        roles = probe_roles(turns, self.template)
        if not roles:
            return None
        key = (roles, json.dumps(options, default=str) if options else "")
        if key not in self._layouts and len(self._layouts) < MAX_CACHED_LAYOUTS:
            self._layouts[key] = self._probe_layout(roles, options)
        layout = self._layouts.get(key)
        return layout.apply(turns, self.template, options) if layout else None

    def _probe_layout(self, roles: tuple[str, ...], options: TemplateOptions) -> TurnLayout | None:
        probe = make_probe(roles)
        try:
            examples = self._render_examples(probe, options, FieldUsage())
            return TurnLayout.from_probe(probe, examples, self.template, options)
        except BadRecord:
            return None


def _join_rendered_turns(
    conversation: TemplatedConversation, render_turn: Callable[[int], RenderedTurn]
) -> list[RawTextExample]:
    """Render each learned turn, and put as many turns into one example as its text can hold.

    It works from the last turn back. A turn joins the example of the later turns if that example's text begins with
    the turn's context and target. Otherwise the turn begins a new example. The examples share their prefixes with the
    text of the last turn, so that a long history is held only once.
    """
    learned = conversation.learned_indexes
    later_examples: list[RawTextExample] = []  # The finished examples, the last one first.
    base = ""  # The text of the last turn's example.
    text = ""  # The text of the example that is being filled.
    spans: list[Span] = []  # Its learned spans, the last one first.

    def finish_example() -> RawTextExample:
        return RawTextExample(text, spans[::-1], templated=True)

    for position in reversed(range(len(learned))):
        index = learned[position]
        context, target = render_turn(index)
        first_unchecked = learned[position - 1] + 1 if position else 0
        conversation.check_turns_are_rendered(context, first_unchecked, index)

        span = (len(context), len(context) + len(target))
        text_holds_turn = text.startswith(context) and text.startswith(target, len(context))
        if not text_holds_turn or _runs_into_next_turn(span, spans, conversation.usage):
            if text:
                later_examples.append(finish_example().sharing_prefix_with(base))
            text = context + target
            base = base or text
            spans = []
        spans.append(span)

    if later_examples:
        return [finish_example().sharing_prefix_with(base), *reversed(later_examples)]
    # A single example is the full rendering if possible. What follows the last answer is not learned, so it is no
    # fault if the template cannot render it.
    with suppress(BadRecord):
        full_text = conversation.render()
        if full_text.startswith(text):
            text = full_text
    return [finish_example()]


def _runs_into_next_turn(span: Span, later_spans: list[Span], usage: FieldUsage) -> bool:
    """Return whether no token lies between two turns. The second would be learned as continuing past a stop token."""
    if usage.began_in_format_1:
        return False
    return bool(later_spans) and later_spans[-1][0] == span[1]


def _try_single_rendering(conversation: TemplatedConversation) -> list[RawTextExample] | None:
    """Return the single rendering, if it has all thinking and a sample of its turns are as they would be one by one."""
    if len(conversation.learned_indexes) <= MAX_TURNS_RENDERED_ONE_BY_ONE:
        return None
    try:
        example = render_once(conversation)
        if count_turns_that_lose_thinking(conversation, example):
            return None
        spans = dict(zip(conversation.learned_indexes, example.answers or [], strict=True))
        for index in _sample_turns(conversation):
            start, stop = spans[index]
            if conversation.render_turn(index) != RenderedTurn(example.own_text[:start], example.own_text[start:stop]):
                return None
    except BadRecord:  # Whether the record is really at fault is for `_join_rendered_turns` to say.
        return None
    return [example]


def _try_excerpts(conversation: TemplatedConversation) -> list[RawTextExample] | None:
    """Return the examples made from excerpts, if a sample of the turns are as they would be after the full history."""
    try:
        excerpts = ExcerptRenderer.create(conversation)
        if excerpts is None:
            return None
        for index in _sample_turns(conversation):
            if excerpts.render_turn(index) != conversation.render_turn(index):
                return None
        return _join_rendered_turns(conversation, excerpts.render_turn)
    except BadRecord:
        return None


def _sample_turns(conversation: TemplatedConversation) -> list[int]:
    """Return the indexes of the learned turns on which a shortcut is checked: the first and the last of each kind.

    Two turns are of one kind if the template can see no difference in them, in the two turns before, or in the next.
    """
    features = [_visible_features(conversation, index) for index in range(len(conversation.turns))]
    first_of_kind: dict[tuple[object, ...], int] = {}
    last_of_kind: dict[tuple[object, ...], int] = {}
    for index in conversation.learned_indexes:
        kind = tuple(features[max(0, index - 2) : index + 2])
        first_of_kind.setdefault(kind, index)
        last_of_kind[kind] = index
    return sorted({*first_of_kind.values(), *last_of_kind.values()})


def _visible_features(conversation: TemplatedConversation, index: int) -> tuple[object, ...]:
    """Return all that a template may branch on in one turn."""
    turn = conversation.turns[index]
    text = conversation.texts[index]
    keywords = [word for word in conversation.template.keywords if word in turn.text]
    return (
        turn.role,
        min(len(turn.tool_calls), 2),  # No call, one, or several.
        bool(text.answer),
        bool(text.thinking),
        bool(text.inline_block),
        *conversation.messages[index].keys(),
        *keywords,
    )


def _with_context_span(example: RawTextExample, turns: list[Turn], trimmable_text: str = "") -> RawTextExample:
    """Mark the span that may be trimmed: `trimmable_text`, or else the longest text before the first answer."""
    if not trimmable_text:
        first_answer = next((index for index, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        texts = [part for turn in turns[:first_answer] for part in turn.parts]
        trimmable_text = max(texts, key=len, default="")
    return example._replace(context=find_span(example.text, trimmable_text))
