"""Every causal model type of the installed Transformers, through the start-up check and then a harder one.

    python -m benchmarks.models [TYPE ...]

The second check has other lengths in the config, rows of three times the longest, more layers and other weights. The
exit status is 1 if a type passes the first and not the second.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

from ulysft.batch import Segment
from ulysft.errors import UserError
from ulysft.model.parity_check import TOLERANCE, check_parity, max_relative_error
from ulysft.model.tracing.model_spec import trace_model
from ulysft.model.tracing.tiny_config import shrink_to_tiny_config
from ulysft.pretrained.model_config import Pretrained, turn_off_attention_dropout

LENGTH = 32
SEGMENTS = (Segment(0, 11), Segment(11, 70), Segment(81, 3, 1), Segment(84, 41, 1), Segment(125, 3 * LENGTH + 3))
_LAYERS = 6  # the first so many, beside one of each kind. Rounding grows with each one of random weights.
# For default configs that leave them to the checkpoint.
_LEFT_OPEN = {"head_dim": 128, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 8}
_LEFT_OPEN |= {"n_shared_experts": 1}


class Result(NamedTuple):
    status: str  # exact, refused or wrong
    detail: str


def default_config(kind: str) -> Any:
    """As Transformers has it, but without attention dropout, which `model.config` would turn off."""
    from transformers import AutoConfig

    config = AutoConfig.for_model(kind)
    text = config.get_text_config()
    turn_off_attention_dropout(text)
    text.update({key: value for key, value in _LEFT_OPEN.items() if vars(text).get(key, value) is None})
    return config


def examine(kind: str) -> Result:
    try:
        config = default_config(kind)
    except Exception:  # some need values that only a checkpoint has
        return Result("refused", "Transformers has no default config of it")
    try:
        check_parity(Pretrained(kind, config))
    except UserError as error:
        return Result("refused", error.problem.partition("exactly: ")[2].rstrip("."))
    small = shrink_to_tiny_config(config, LENGTH, longest=4 * LENGTH)
    model_spec = trace_model(small)
    layers = sorted({*model_spec.representative_layers, *range(min(_LAYERS, len(model_spec.layers)))})
    error = max_relative_error(small, SEGMENTS, seed=7, layers=layers)
    return Result("exact" if error < TOLERANCE else "wrong", f"{error:.1e}")


def main() -> None:
    from transformers import logging
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", help="model types; all if none is given")
    warnings.simplefilter("ignore")
    logging.set_verbosity_error()
    found = defaultdict(list)
    for kind in parser.parse_args().types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        result = examine(kind)
        found[result.status].append(kind)
        print(f"{kind:28} {result.status:8} {result.detail}", flush=True)
    for status in ("exact", "refused", "wrong"):
        print(f"\n{len(found[status])} {status}: {', '.join(found[status])}")
    sys.exit(bool(found["wrong"]))


if __name__ == "__main__":
    main()
