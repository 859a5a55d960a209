"""Turns the user's files into each rank's slice of every micro-batch. Read `corpus` first, then `row_stream`.

`sources/` reads records from files. `formats/`, `chat/` and `tokenization/` make examples of them, which `cache/`
keeps. `splitting/` holds examples out for evaluation, and `packing/` puts them into rows and steps. `streaming/` does
all that for one window of records at a time, without a cache on disk.
"""
