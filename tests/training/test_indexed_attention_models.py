"""Models with indexed attention or shared keys through the real command, on a tree beside packed examples.

`test_models.py` has them on 2 ranks with one shared prefix, and checks their exports.
"""

import random

import pytest

from tests.support import tiny_sparse
from tests.support.tiny import example, tiny_model
from tests.support.trained import LORA, Trained, train_together
from tests.support.trees import random_tree

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

FAMILIES = (*tiny_sparse.CONFIGS, "gemma4_e2b")
SAVING_MEMORY = ("memory.offload_activations=true", "memory.recompute_layers=true")
CASES = [*((3, family, ()) for family in FAMILIES), *((2, family, (LORA, *SAVING_MEMORY)) for family in FAMILIES)]
# The longest example has seven times as many tokens as a query selects.
RECORDS = [*random_tree(random.Random(26), records=14, longest=9), example(61, [1, 30, 59, 60], 1), example(9, 2, 2)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    trained = {}
    for case in selected:
        sp, family, settings = case
        folder = tmp_path_factory.mktemp(family)
        model = tiny_model(folder / "model", family)
        given = ("data.share_context=tree", "data.seq_len=512", "memory.tile=32", *settings)
        trained[case] = Trained(folder, model, RECORDS, 1, sp, "zero3_ulysses", *given, main=None)
    for ranks in {sp for sp, _, _ in trained}:
        train_together(ranks, [run for (sp, _, _), run in trained.items() if sp == ranks])
    return trained


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case[1], f"sp={case[0]}", *case[2][:1]]))
def test_every_gradient_is_that_of_plain_transformers(runs, case):
    run = runs[case]
    run.read()
    run.assert_answers_exact(RECORDS)
    assert run.record["tokens"] < 0.8 * sum(len(record["labels"]) for record in RECORDS)
