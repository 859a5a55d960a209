"""A record -> token ids and labels. Read `shapes` first, then `labels`."""
