"""The token cache. Read `token_cache` first, then `encoder`, which fills it."""
