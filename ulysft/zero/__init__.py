"""Everything that touches DeepSpeed. Read `engine` first."""
