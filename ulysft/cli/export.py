"""Convert a checkpoint into a Hugging Face folder that `from_pretrained` can load.

A finished run has already exported its last step to final/ in its output folder. Use this command to export a different
checkpoint, or to merge a LoRA adapter into its base model:

    ulysft export runs/my-run merged-model --merge

The command needs no GPU, and holds only a few tensors in memory at a time.
"""

import argparse
import os
from pathlib import Path

from ulysft.errors import UserError, suggest_path
from ulysft.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        type=Path,
        help="the checkpoint to export: a checkpoints/step-N folder, a run's output folder (for its newest "
        "checkpoint), or a run's best/ or final/ (for the checkpoint that it was exported from)",
    )
    parser.add_argument("out", type=Path, help="the folder to write, which must be new or empty")
    parser.add_argument(
        "--merge",
        action="store_true",
        help="merge the LoRA adapter into the base model, and write a full model (default: write only the adapter)",
    )
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="the folder or Hub id of the base model, if it has moved (default: where the run loaded it from)",
    )


def run(args: argparse.Namespace) -> None:
    from ulysft.pretrained.model_name import refuse_mistyped_path

    # The paths are checked before the imports that load torch.
    hint = "Pass a run's output folder, or one of its checkpoints/step-N folders."
    if not os.path.exists(args.checkpoint):
        raise UserError(f"{args.checkpoint} does not exist.{suggest_path(args.checkpoint)}", hint)
    refuse_mistyped_path("--base", args.base)
    from ulysft.checkpoint.finding import find_checkpoint
    from ulysft.export.exporter import export

    checkpoint = find_checkpoint(args.checkpoint)
    if checkpoint is None:
        raise UserError(f"{args.checkpoint} holds no checkpoint.", hint)
    export(checkpoint, args.out, merge=args.merge, base=args.base)
    content = "model"
    if checkpoint.run.identity.lora.r:
        content = "merged model" if args.merge else "LoRA adapter"
    logger.info(f"Exported step {checkpoint.step}. The {content} is in {args.out}.")
