"""The token cache. Read `token_cache` first, then `encoder`, which tokenizes records, and `files`, which saves them."""
