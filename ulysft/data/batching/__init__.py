"""Examples -> rows -> steps -> this rank's slice. Read `layout` first, then `order`, `segments` and `slicing`."""
