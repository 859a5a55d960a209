"""Train under any launcher: deepspeed, torchrun, srun or plain python. `--help` lists the arguments."""

import sys

from ulysft.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
