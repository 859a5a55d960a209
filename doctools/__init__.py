"""Tools that build the manual. `make docs` runs them."""
