"""Finds a source's files and reads their records. Read `find` first, then `readers`."""
