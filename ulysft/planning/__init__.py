"""Checks a run before it starts, and estimates its memory, time and disk. Read `preflight` first, then `memory`."""
