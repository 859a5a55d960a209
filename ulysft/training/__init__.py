"""The run. Read `loop` first; `run` takes the steps, and `engine` holds all that touches DeepSpeed."""
