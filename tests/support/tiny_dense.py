"""Tiny configs of the models with the less common forms of dense attention, in the form that `tiny.py` takes."""

CONFIGS = {}
