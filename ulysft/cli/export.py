"""Turn a checkpoint into a folder that `from_pretrained` loads. Needs no GPU, and memory for a few tensors only."""

import argparse
from pathlib import Path

from ulysft.errors import UserError
from ulysft.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", type=Path, help="checkpoints/step-N, or a run's folder for its newest")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--merge", action="store_true", help="fold a LoRA adapter into the pretrained weights")
    parser.add_argument("--base", metavar="MODEL", help="the pretrained model, if it has moved since the run")


def run(args: argparse.Namespace) -> None:
    from ulysft.checkpoint.export import export
    from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, committed

    path = args.checkpoint
    if not (path / MANIFEST).exists():
        found = committed(path / "checkpoints") or committed(path)
        if path.name == "final":  # made from the run's last checkpoint
            found = committed(path.parent / "checkpoints")
        if not found:
            raise UserError(f"{path} holds no checkpoint.", "Give a run's checkpoints/step-N, or a folder with them.")
        path = found[0]
    try:
        checkpoint = Checkpoint.read(path)
        checkpoint.verify()
    except DamagedCheckpoint as damage:
        raise UserError(damage.problem, "Restore that file, or name an earlier checkpoint.") from None
    export(checkpoint, args.out, merge=args.merge, base=args.base)
    logger.info(f"Wrote step {checkpoint.step} to {args.out}.")
