"""Indexed attention, in which an indexer selects the keys of each query. Read `indexers` first."""
