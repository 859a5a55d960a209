"""Indexed attention, in which an indexer selects the keys that each query attends to.

Such a layer has two mixers. The first selects: read `selection`, and then `indexers`. The second attends to what was
selected: read `attention`, and then `mixer`.
"""
