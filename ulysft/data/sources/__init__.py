"""Finds the files of `data.train` and `data.eval`, and reads their records. Start with `find.py`, then `readers/`.

Each entry of those settings is a source. Its own settings reach the readers and the parser in `SourceFile.options`.
"""
