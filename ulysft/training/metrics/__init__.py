"""An evaluation's metrics: `breakdowns` divides them up, and `text` writes them for the terminal."""
