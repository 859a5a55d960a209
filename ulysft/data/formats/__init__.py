"""The record formats, which turn a record's fields into raw examples: text or token ids with the answers marked.

A record passes through these stages, which `RecordParser.read` in `registry.py` runs. Read that first.

1. Its fields get our names, after `data.columns` and `data.ignore_fields`. If it is laid out as some API or dataset has
   it, `published_layouts.py` first rewrites it, and `choices.py` moves any choices into its question.
2. The fields that it has select a `RecordFormat`, among those that the task takes.
3. That format's builder pops the fields that it uses, and returns the raw examples:

       token_ids.py    input_ids or token_ids, with any labels and masks
       plain_text.py   text, as a document or with markers before its answers
       answers.py      prompt and completion; a question and its answer; a conversation
       questions.py    a document with a list of questions
       pairs/          chosen and rejected
       scored.py       a text, a conversation or an answer that a score head reads as a whole
       unanswered.py   a prompt whose answer the model writes

   The builders share `prompts.py`, which puts the system text, the history and the context before an answer. Whatever
   needs a chat template continues in the package `chat`.
4. The fields that are left are reported as unused (`field_usage.py`, `reading_notes.py`). The record is refused if it
   would be learned wrongly without them (`answer_checks.py`).

The package `tokenization` then turns the raw examples into token ids and labels.

To add a format, write a builder and list it in `RECORD_FORMATS`. New field names go into `RECORD_FIELDS` in
config/data_settings.py.
"""
