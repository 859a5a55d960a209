"""Runs `ulysft train`, for launchers that need a script, such as deepspeed or torchrun. See `--help`."""

import sys

from ulysft.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
