"""Measurements of ulysft against its peers. README.md says how to run them."""
