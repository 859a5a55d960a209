"""A record -> token ids and labels. Read `shapes` first, then `turns` for conversations, then `labels`."""
