"""Translate an Axolotl or TRL YAML file into ulysft's settings.

The result is YAML that `ulysft train --config` takes as it is. Its comments list the keys that were left out, and why.
If leaving a key out would change what is learned, or if a key is unknown, nothing is written, and the error lists all
such keys.

    ulysft import axolotl.yaml --output run.yaml
    ulysft import trl.yaml --ignore neftune_noise_alpha
"""

import argparse
import shlex
from pathlib import Path

from ulysft.cli.common import options
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.recipes.importer import import_recipe
from ulysft.recipes.output import to_commented_yaml
from ulysft.recipes.trl import IMPORTED_TASKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", type=Path, metavar="RECIPE.yaml", help="the Axolotl or TRL file to translate")
    options.add_output(parser, "the file to write the settings to, which must not exist yet (default: standard output)")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="KEY",
        help="leave out this key of the recipe, even if that changes what is learned; repeat the option for more keys",
    )
    parser.add_argument(
        "--task",
        choices=IMPORTED_TASKS,
        help="the task of a TRL recipe, which TRL takes from its command line (default: inferred from the keys)",
    )


def run(args: argparse.Namespace) -> None:
    settings_text = to_commented_yaml(import_recipe(args.recipe, args.ignore, args.task))
    if args.output is None:
        print(settings_text, end="")
        return
    try:
        with args.output.open("x", encoding="utf-8") as file:
            file.write(settings_text)
    except FileExistsError:
        raise UserError(f"{args.output} already exists.", "Remove that file, or pass a different --output.") from None
    except OSError as error:
        hint = "Pass a file in an existing folder that you can write to."
        raise UserError(f"Cannot write {args.output}: {error.strerror}.", hint) from None
    logger.info(f"Wrote {args.output}. Its comments say what was left out, and how the run differs from the recipe's.")
    logger.info(f"To see what the model will be trained on: ulysft inspect --config {shlex.quote(str(args.output))}")
