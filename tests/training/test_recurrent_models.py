"""Models with Mamba-2, KDA or short convolutions through the real command, packed and on a tree.

`test_models.py` has them on 2 ranks with short packed examples, and checks their exports.
"""

import pytest
import torch

from tests.support import reference
from tests.support.tiny import example, tiny_model
from tests.support.tiny_recurrent import CONFIGS
from tests.support.trained import LORA, Trained, train_together
from ulysft.model.hf.quantization import nf4_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FOUR_BIT = "model.load_in_4bit=true"
SAVING_MEMORY = ("memory.head_groups=2", "memory.offload_activations=true", "memory.recompute_layers=true")
CASES = [
    *((3, family, ()) for family in CONFIGS),
    *((2, family, (LORA, *SAVING_MEMORY, *[FOUR_BIT] * (family == "granitemoehybrid"))) for family in CONFIGS),
]
# One row holds a tree with three forks, two of them closer than the convolution is long, and two other examples.
_LONGEST = example(560, 9, 0)
RECORDS = [
    _LONGEST,
    *(example(fork + 20, 5, fork, _LONGEST["input_ids"][:fork]) for fork in (150, 152, 530)),
    example(70, 9, 1),
    example(10, 3, 2),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    trained = {}
    for case in selected:
        sp, family, settings = case
        folder = tmp_path_factory.mktemp(family)
        model, given = (
            tiny_model(folder / "model", family),
            ("data.share_context=tree", "data.seq_len=1024", "memory.tile=200", *settings),
        )
        trained[case] = Trained(folder, model, RECORDS, 1, sp, "zero3_ulysses", *given, main=None)
    for ranks in {sp for sp, _, _ in trained}:
        train_together(ranks, [run for (sp, _, _), run in trained.items() if sp == ranks])
    return trained


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case[1], f"sp={case[0]}", *case[2][:1]]))
def test_every_gradient_is_that_of_plain_transformers(runs, case):
    run, settings = runs[case], case[2]
    run.read()
    four_bit = {"quantization_config": nf4_config(torch.float32, ["lm_head"]), "device_map": "cpu"}
    model = run.before(**four_bit if FOUR_BIT in settings else {})
    run.assert_exact(model, reference.answer_loss(model, RECORDS))
    assert run.record["examples"] == len(RECORDS)
    assert run.record["tokens"] < 0.5 * sum(len(record["labels"]) for record in RECORDS)
