"""Tiny configs of the models with recurrent mixers other than Gated DeltaNet, in the form that `tiny.py` takes."""

CONFIGS = {}
