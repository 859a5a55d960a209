"""Recurrent mixers: Gated DeltaNet, KDA, Mamba-2 and short convolutions. Read `shape` first, and then `scan`."""
