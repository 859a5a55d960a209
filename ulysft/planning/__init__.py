"""What a run needs of memory, time and disk, before it starts. Read `plan` first, then `memory`."""
