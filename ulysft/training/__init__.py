"""A training run from start to end. Read `trainer` first, which has the loop and the step, then `callbacks`."""
