"""Token mixers: the one place in a layer where tokens meet. Read `base` first, then `registry`."""
