"""Holds out evaluation examples for `data.eval_fraction`. Read `holdout` first."""
