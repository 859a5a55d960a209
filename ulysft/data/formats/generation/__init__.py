"""The records that `ulysft generate` reads (`placeholders`), and those that it writes (`answer_lines`)."""
