"""segments -> blocks -> kernel calls, inside the Ulysses all-to-all. `ulysses` is the door."""
