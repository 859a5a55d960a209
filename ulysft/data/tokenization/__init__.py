"""Turns raw examples into token ids and labels.

A `RawTextExample` marks its answers as spans of characters. It passes through these stages:

1. `offsets.py` tokenizes its text into a `Tokenized`, which can say which tokens hold a given span. If the example
   shares a prefix with others, `splicing.py` does this instead, and tokenizes that prefix only once. Both leave very
   long texts to `long_texts.py`, which tokenizes them in windows. All three give the tokens of the text as a whole.
2. `labels.py` adds BOS and EOS where they are missing, and makes an `Example`. A token is supervised if it holds any
   character of an answer. Read that module first.

A `RawTokenExample` goes straight to the second stage. `vocabulary.py` holds the tokenizer and the special tokens.
"""
