"""`ulysft doctor`: finds what would stop or slow a run, in a minute instead of after a wait in the queue."""
