"""Finds the files of `data.train` and `data.eval`, and reads their records. Start with `find.py`, then `readers/`."""
