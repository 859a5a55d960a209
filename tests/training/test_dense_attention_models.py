"""Gemma 2 and Llama 4 through the real command, on 2 and 3 ranks: every gradient against plain Transformers.

`test_models.py` has them packed on 2 ranks. On 3 ranks, Llama 4's 4 heads do not divide evenly, so the ranks share one.
The examples are several times longer than the window of 6 tokens and the chunk of 7.
"""

import random

import pytest
import torch

from tests.support import reference
from tests.support.tiny import tiny_model, varied_examples
from tests.support.trained import LORA, SHARED, Trained, train_together
from tests.support.trees import random_pairs, random_tree

pytestmark = pytest.mark.slow

TREE, REWARD = "data.share_context=tree", "task=reward"
EXPERTS = "lora.target_modules=[all-linear,experts]"
TREE_RECORDS = random_tree(random.Random(26), records=14, longest=9)
PAIRS = random_pairs(random.Random(5), records=5)
CASES = [
    (2, "gemma2", (TREE, LORA)),
    (2, "llama4_multimodal", (TREE, LORA, EXPERTS, "memory.keep_activations=true")),
    (2, "llama4_multimodal", (REWARD,)),
    (3, "gemma2", (SHARED, "memory.recompute_layers=true")),
    (3, "gemma2", (TREE,)),
    (3, "llama4", (SHARED, "memory.recompute_layers=true", "memory.offload_activations=true")),
    (3, "llama4", (TREE,)),
]


def records_for(settings):
    if REWARD in settings:
        return PAIRS
    return TREE_RECORDS if TREE in settings else varied_examples()


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    runs_by_case = {}
    for case in cases:
        sp, name, settings = case
        folder = tmp_path_factory.mktemp(name)
        model, records = tiny_model(folder / "model", name), records_for(settings)
        # All the records are packed into one row.
        arguments = ("data.seq_len=1024", "train.global_batch_size=1", "memory.tile=32", *settings)
        runs_by_case[case] = Trained(folder, model, records, 1, sp, "zero3_ulysses", *arguments, main=None)
    for ranks in {sp for sp, _, _ in cases}:
        train_together(ranks, [run for (sp, _, _), run in runs_by_case.items() if sp == ranks])
    return runs_by_case


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[1]} sp={case[0]} {case[2][0]}")
def test_gradients_and_export(runs, case):
    """The reference loads the first step's export. So its loss equals the second step's only if that is right too."""
    run, settings = runs[case], case[2]
    run.read()
    if REWARD in settings:
        model = run.before(reward=True)
        pairs = [[example["input_ids"] for example in pair] for pair in reference.answers_of(PAIRS)]
        run.assert_exact(model, reference.pair_loss(model, pairs))
        return
    records = records_for(settings)
    run.assert_answers_exact(records)
    lengths = torch.tensor([len(record["input_ids"]) for record in records])
    assert lengths.max() > 4 * 7 and run.record["tokens"] < lengths.sum()
    assert EXPERTS not in settings or any(".experts." in name for name in run.gradients)
