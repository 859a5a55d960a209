"""Packs examples into rows, orders the rows into steps, and slices them for each rank. Read `rows` first."""
