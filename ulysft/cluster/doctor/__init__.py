"""`ulysft doctor`: finds what would stop or slow a run before it waits in the queue. Read `runner` first."""
