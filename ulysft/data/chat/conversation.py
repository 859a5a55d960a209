"""The conversation model: a list of `Turn`s, which depends on neither the file's format nor the chat template."""

from dataclasses import dataclass, field, replace

from ulysft.data.field_usage import Fields


@dataclass(slots=True)
class Turn:
    """One message of a conversation."""

    role: str  # One of system, user, assistant and tool.
    content: str | list[str] = ""  # It is a list if the record has the text in parts.
    learned: bool = True  # This matters only for the assistant's turns.
    thinking: str = ""  # Thinking that the record has in a field or a part. Inline thinking stays in `content`.
    tool_calls: list[Fields] = field(default_factory=list)  # In OpenAI's format, with the arguments decoded.
    call_reference: Fields = field(default_factory=dict)  # The `tool_call_id` and `name` of a tool result's call.
    extra_fields: Fields = field(default_factory=dict)  # Unknown keys, which the template gets if it reads them.
    path: str = ""  # The record's field that the turn came from, for messages.
    thinking_key: str = ""  # The key under which the record has `thinking`, for messages.
    template_options: Fields = field(default_factory=dict)  # The template's variables that a system turn sets.

    @property
    def parts(self) -> list[str]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(self.content)

    @property
    def is_text_only(self) -> bool:
        """Whether the turn is nothing but a role and text, with no use of tools and no further fields."""
        return not (
            self.tool_calls or self.thinking or self.extra_fields or self.template_options or self.role == "tool"
        )

    def repeats(self, other: "Turn") -> bool:
        """Return whether two turns have the same role, text and calls. Their thinking may differ."""
        return (
            self.role == other.role and self.text.strip() == other.text.strip() and self.tool_calls == other.tool_calls
        )


def as_unlearned(turns: list[Turn]) -> list[Turn]:
    """Return copies of the turns that serve only as context."""
    return [replace(turn, learned=False) for turn in turns]


def same_turns(first: list[Turn], second: list[Turn]) -> bool:
    """Return whether two lists of turns repeat each other, turn by turn."""
    return len(first) == len(second) and all(map(Turn.repeats, first, second))


def count_repeated_turns(earlier: list[Turn], later: list[Turn]) -> int:
    """Return how many of the last turns of `earlier` are repeated at the start of `later`.

    Datasets often hold a prompt twice. An answer at the start of `later` never counts as a repetition.
    """
    if not later or later[0].role == "assistant":
        return 0
    for count in range(min(len(earlier), len(later)), 0, -1):
        if same_turns(earlier[-count:], later[:count]):
            return count
    return 0


def join_turns(earlier: list[Turn], later: list[Turn]) -> list[Turn]:
    """Join two lists of turns, keeping only once the turns that `later` repeats. Either may have the system turn.

    For example, [user] and [system, user, assistant] give [system, user, assistant] if the user's turn is the same.
    """
    system = later[:1] if later[0].role == "system" else []
    after_system = later[len(system) :]
    repeated = count_repeated_turns(earlier, after_system)
    if not repeated:
        return earlier + later
    if same_turns(system, earlier[:1]):
        system = []
    return [*system, *earlier, *after_system[repeated:]]
