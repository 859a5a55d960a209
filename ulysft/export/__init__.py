"""Turns a checkpoint into a Hugging Face folder. Read `exporter` first."""
