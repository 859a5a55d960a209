"""segments -> blocks -> kernel calls, inside the Ulysses all-to-all. Read `ulysses` first."""
