"""The kernels of indexed attention: one scores the keys, and one attends to the selected ones. Read `base` first."""
