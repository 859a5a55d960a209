"""Recurrent mixers, such as Gated DeltaNet. Read `scan` first."""
