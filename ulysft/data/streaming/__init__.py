"""Trains directly from a source, without a token cache. Read `windows` first."""
