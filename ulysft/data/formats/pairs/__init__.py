"""The format of a preference record. Read `records` first."""
