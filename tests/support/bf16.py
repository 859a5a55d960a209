"""Checks that a bf16 run's gradients are about as near to float32's as those of plain Transformers in bf16.

Both errors come from rounding, so both are random, and they change with the CPU's instruction set. In a single step,
one error can be twice the other by chance, above all for a small parameter such as a router. The errors are therefore
summed over several steps.
"""

from collections import Counter

import pytest
import torch

from tests.support import reference
from ulysft.model.projections import float32_router_names

LAST_STEP = 7
SETTINGS = ("train.precision=bf16", f"train.max_steps={LAST_STEP}", f"train.keep_checkpoints={LAST_STEP}")


def with_rounded_weights(model, dtype):
    """Round the weights to bf16, as the run does, and store them in `dtype`. Some routers stay in float32."""
    float32_names = float32_router_names(model) if not hasattr(model, "peft_config") else ()
    for name, parameter in model.named_parameters():
        if name not in float32_names:
            parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def assert_within_twice_the_error_of_transformers(run, plain_loss):
    """Compare each parameter's gradient in a `Trained` run that was given `SETTINGS`.

    `plain_loss(dtype)` returns `run.before()` with rounded weights in that type, and the model's loss.
    """
    our_errors, plain_errors = Counter(), Counter()
    for step in range(2, LAST_STEP + 1):
        run.read(step)
        model, loss = plain_loss(torch.float32)
        exact, plain = reference.gradients(model, loss), reference.gradients(*plain_loss(torch.bfloat16))
        assert run.gradients.keys() == exact.keys()
        assert run.record["loss"] == pytest.approx(loss.item(), rel=2e-2)
        for name in exact:
            our_errors[name] += reference.relative(run.gradients[name], exact[name])
            plain_errors[name] += reference.relative(plain[name], exact[name])
    ratios = {name: our_errors[name] / plain_errors[name] for name in our_errors}
    assert all(ratio <= 2 for ratio in ratios.values()), ratios


def assert_answers_within_twice_the_error(run, records, attention="eager"):
    """The same check for supervised fine-tuning. `attention` is the kernel that Transformers uses in bf16."""

    def plain_loss(dtype):
        model = with_rounded_weights(run.before(dtype=dtype), dtype)
        if dtype == torch.bfloat16:
            model.set_attn_implementation(attention)
        return model, reference.answer_loss(model, records)

    assert_within_twice_the_error_of_transformers(run, plain_loss)
