"""Loads a Transformers model as the settings describe it. Read `loading` first."""
