"""Element-wise work in few passes over memory. Read `install` first, then `operations`."""
