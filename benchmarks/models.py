"""Checks which models ulysft trains, and writes the lists in docs/reference/models.md.

    python -m benchmarks.models [NAME or TYPE ...]

It checks the models of known_models.yaml, and then every type of Transformers with its default config. A config that
passes the start-up check also gets a harder one, with other lengths, more layers and longer rows. The exit status is 1
if any passes only the first. If you name models or types, only those are checked, and the page stays as it is.
"""

import argparse
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks.model_configs import KnownModel, all_model_types, default_config, known_models, layer_types_left_out
from benchmarks.models_page import PAGE, Result, Status, render, with_generated_text
from ulysft.batch import Segment
from ulysft.errors import UnsupportedModelError, UserError, describe_error
from ulysft.model.parity_check import TOLERANCE, check_parity, max_relative_error
from ulysft.model.tracing.model_spec import check_precision, trace_model
from ulysft.model.tracing.tiny_config import shrink_to_tiny_config
from ulysft.pretrained.model_config import Pretrained

# In the harder check, no length in the config is above this, and the longest example has three times as many tokens.
_LENGTH = 32
_SEGMENTS = (Segment(0, 11), Segment(11, 70), Segment(81, 3, 1), Segment(84, 41, 1), Segment(125, 3 * _LENGTH + 3))
# It runs this many of the first layers, and one of each kind. With random weights, each layer adds to the rounding.
_FIRST_LAYERS = 6
_SEEDS = (7, 8)


def check_model(model: KnownModel) -> Result:
    """Check a known model, or a type's default config if `model` has no name."""
    try:
        config = default_config(model.model_type, model.changes)
    except Exception as error:  # Some configs need values that only a checkpoint has, and fail in any way without.
        reason = f"its config cannot be built ({describe_error(error).rstrip('.')})"
        return Result(model.model_type, model.model_type, "unchecked", reason, model.name)
    status, reason = _check_config(config)
    if status == "passes" and model.obstacle:
        status, reason = "refused", model.obstacle
    result = Result(model.model_type, config.get_text_config().model_type, status, reason, model.name, model.note)
    if result.trains and not model.name and (left_out := layer_types_left_out(config)):
        return result._replace(status="unchecked", reason=f"its default config has no {' or '.join(left_out)} layers")
    return result


def _check_config(config: Any) -> tuple[Status, str]:
    """Return the status of a config, and the reason if it does not simply pass."""
    try:
        check_parity(Pretrained(config.model_type, config))
    except UserError as error:
        return "refused", error.problem.split("exactly: ", 1)[-1].rstrip(".")
    if failure := _failure_in_harder_check(config):
        return "wrong", f"it passes the start-up check, but on longer rows {failure}"
    try:
        check_precision(trace_model(config), torch.bfloat16)
    except UnsupportedModelError as error:
        return "fp32 only", str(error)
    return "passes", ""


def _failure_in_harder_check(config: Any) -> str | None:
    """Describe how the harder check fails, or return None if it passes."""
    try:
        tiny_config = shrink_to_tiny_config(config, _LENGTH, longest=4 * _LENGTH)
        model_spec = trace_model(tiny_config)
        layers = sorted({*model_spec.representative_layers, *range(min(_FIRST_LAYERS, len(model_spec.layers)))})
        for seed in _SEEDS:  # Rounding may tip a router or an indexer, but hardly with both seeds.
            relative_error = max_relative_error(tiny_config, _SEGMENTS, seed, layers=layers)
            if relative_error < TOLERANCE:
                return None
    except Exception as error:  # One model's failure must not cost the results of all the others.
        return f"it fails ({describe_error(error).rstrip('.')})"
    return f"its gradients have a relative error of {relative_error:.1e}"


def _start_worker() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("selected", nargs="*", metavar="NAME or TYPE", help="such as 'Gemma 2' or gemma2")
    parser.add_argument("--workers", type=int, default=2, help="the number of processes (default: 2)")
    args = parser.parse_args()

    models = [*known_models(), *(KnownModel("", model_type, {}, "") for model_type in all_model_types())]
    if unknown := set(args.selected) - {model.name or model.model_type for model in models}:
        parser.error(f"{min(unknown)} is neither in known_models.yaml nor a type of language model")
    if args.selected:
        models = [model for model in models if {model.name, model.model_type} & set(args.selected)]
    else:
        with_generated_text(PAGE.read_text(), "")  # A page without its markers should fail before the checks do.

    results = []
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        for result in pool.map(check_model, models):
            print(f"{result.name or result.model_type:28} {result.status:10} {result.reason}", flush=True)
            results.append(result)
    if not args.selected:
        PAGE.write_text(with_generated_text(PAGE.read_text(), render(results, transformers.__version__)))
    if wrong := [result.name or result.model_type for result in results if result.status == "wrong"]:
        sys.exit(f"These pass the start-up check, but not the harder one: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
