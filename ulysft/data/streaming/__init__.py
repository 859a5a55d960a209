"""Trains directly from the sources, without a token cache. Read `windows` first, then `row_order` and `stream`."""
