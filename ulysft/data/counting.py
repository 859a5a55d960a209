"""How long a stream is, without reading it."""
