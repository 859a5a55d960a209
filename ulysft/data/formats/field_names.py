"""The names under which records have their question, their answer or their conversation, in order of preference."""

QUESTION_FIELDS = ("question", "instruction", "prompt", "query", "input")
ANSWER_FIELDS = ("answer", "answers", "response", "output", "completion")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
