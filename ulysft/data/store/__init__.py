"""The cache of examples. Read `table` first; `encoder` fills it."""
