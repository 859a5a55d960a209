"""Learns a model's structure by running it on the meta device. Read `model_spec` first."""
