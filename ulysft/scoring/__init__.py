"""`ulysft score`: runs a reward model, a classifier or a language model over a file. Read `score` first."""
