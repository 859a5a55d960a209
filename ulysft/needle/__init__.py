"""`ulysft needle`: measures how well a model retrieves facts, by length and depth. Read `measurement` first."""
