"""Softmax attention: segments become blocks, and blocks become kernel calls. Read `ulysses` first."""
