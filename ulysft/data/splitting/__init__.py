"""Holds out evaluation examples for `data.eval_fraction`. Start with `holdout.py`."""
