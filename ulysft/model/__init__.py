"""Loads a Hugging Face model, and runs it on one rank's shard of a micro-batch.

Read `forward/decoder.py` first, and then `forward/layer.py`. `forward/prepare.py` lists all that we change in a model.
"""
