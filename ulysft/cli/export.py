"""Turn a checkpoint into a folder that `from_pretrained` loads. Needs no GPU, and memory for a few tensors only."""

import argparse
from pathlib import Path

from ulysft.errors import UserError
from ulysft.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="checkpoints/step-N, a run's best, or its folder for its newest")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into the pretrained weights")
    parser.add_argument("--base", metavar="MODEL", help="the pretrained model, if it has moved since the run")


def run(args: argparse.Namespace) -> None:
    from ulysft.checkpoint.finding import find_checkpoint
    from ulysft.export.exporter import export

    checkpoint = find_checkpoint(args.checkpoint)
    if checkpoint is None:
        hint = "Give a run's checkpoints/step-N, or a folder with them."
        raise UserError(f"{args.checkpoint} holds no checkpoint.", hint)
    export(checkpoint, args.out, merge=args.merge, base=args.base)
    logger.info(f"Wrote step {checkpoint.step} to {args.out}.")
