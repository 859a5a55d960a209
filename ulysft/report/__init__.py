"""`ulysft report`: one HTML page about one or more runs. Read `page` first, then `runs`.

A report only reads files. It takes no lock, imports no code that a run's settings name, and needs no torch.
"""
