"""`ulysft generate`: a model's own answers to the evaluation data, or to the user's prompts. Read `answers` first.

reading.py       Finds the records, and makes a `Prompt` (`prompts.py`) for each answer that is wanted.
parsing.py       Reads one record, with or without its answers, and notes what each prompt says as text.
decoding.py      Writes answers with Transformers. `server.py` asks an OpenAI-compatible server instead.
rating.py        Compares the answers with the expected ones (`metrics.py`), and chooses those to keep.
output.py        Makes each answer a line that training reads.
"""
