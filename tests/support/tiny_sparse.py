"""Tiny configs of the models with indexed attention, in the form that `tiny.py` takes."""

CONFIGS = {}
