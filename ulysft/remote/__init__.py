"""Reads from servers that may fail for a while, and from a Hub whose branches move. Read `retry` first."""
