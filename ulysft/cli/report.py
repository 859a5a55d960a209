"""Write one self-contained HTML page with the results of one or more runs.

    ulysft report runs/my-run

The page has the training curves, the evaluations by length, position and group, the grids of `ulysft needle`, the worst
examples and the settings. Several runs are drawn in the same charts, with a table of the settings that differ.

A run may still be in progress, and nothing in its folder is changed. The page opens in any browser, without a network.
"""

import argparse
from pathlib import Path

from ulysft.cli.common import options
from ulysft.errors import UserError
from ulysft.log import logger


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="the output_dir of a run")
    options.add_output(
        parser,
        "the file to write; an earlier report there is replaced, but no other file (default: report.html)",
        default=Path("report.html"),
    )
    parser.add_argument(
        "--examples",
        type=int,
        default=10,
        metavar="N",
        help="show the N worst examples of each evaluation set; 0 keeps their text off the page (default: 10)",
    )


def run(args: argparse.Namespace) -> None:
    if args.examples < 0:
        raise UserError(f"--examples is {args.examples}.", "Pass a whole number, or 0 to leave the examples out.")
    from ulysft.report.page import write_report

    write_report(args.runs, args.output, args.examples)
    logger.info(f"The report is in {args.output}. Open it in a browser.")
