"""Reads from servers that may fail for a while, and from a hub whose branches move. Read `retry` first."""
