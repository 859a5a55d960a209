"""Runs the command line as `python -m ulysft`, which is how launchers start each rank."""

from ulysft.cli import main

if __name__ == "__main__":
    main()
