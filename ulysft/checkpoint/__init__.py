"""What a run stores: its records, its checkpoints and its output folder. Read `records` first, then `format`."""
