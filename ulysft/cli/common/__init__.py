"""What several commands have in common: their options, the early check of paths, and the launch of ranks."""
