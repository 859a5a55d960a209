"""files -> sources/ -> examples/ -> store/ -> batching/ -> this rank's slice. Read `corpus` first, then `stream`."""
