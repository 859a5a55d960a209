"""The kernels of indexed attention: one scores the keys, and one attends to the selected ones. Read `base` first.

`choice` picks `triton_kernels` on a GPU if they pass `check`, and otherwise `torch_kernels`.
"""
