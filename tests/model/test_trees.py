"""Random trees and pairs in one process: every gradient against plain Transformers on each example alone."""

import random
from pathlib import Path

import pytest
import torch

from tests.support import reference
from tests.support.alone import assert_exact, one_batch, sp_model_of
from tests.support.tiny import tiny_model
from tests.support.trees import each_turn_once, random_pairs, random_tree
from ulysft.tasks.base import sum_by_example
from ulysft.tasks.dpo import Dpo
from ulysft.tasks.sft import Sft

# Full attention, a window, sinks beside a window, DeltaNet layers, and frequencies that change with the length.
FAMILIES = ("llama", "mistral", "gpt_oss", "qwen3_5", "phi4")


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp(request.param), request.param)


def as_lists(outputs):
    return {name: values.tolist() for name, values in outputs.items()}


@pytest.mark.parametrize("seed", range(4))
def test_a_random_tree(tmp_path, model, seed):
    rng, once = random.Random(f"{seed}{Path(model).name[:-1]}"), seed == 3
    records = random_tree(rng, records=10, longest=9)
    data = {"share_context": "tree", "seq_len": rng.choice([None, max(len(one["labels"]) for one in records)])}
    batch = one_batch(tmp_path, model, records, repeated_turns="once" if once else "each", **data)
    long = assert_exact(model, batch, each_turn_once(records) if once else records, piece=rng.choice([5, 200]))
    if not once:
        with torch.no_grad():
            results = Sft().results(batch, as_lists(long(batch=batch, scale=1.0)[1]))
            found = sorted(results, key=lambda one: int(one["source"].rpartition(":")[2]))
            plain = reference.load(model)
            expected = [reference.answer_loss(plain, [record]).item() for record in records]
        assert [result["loss"] for result in found] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("sharing", "loss", "sft_weight"), [(False, "sigmoid", 0), ("tree", "ipo", 0.5)])
def test_dpo_on_random_pairs(tmp_path, model, sharing, loss, sft_weight):
    records = random_pairs(random.Random(f"{loss}{Path(model).name[:-1]}"))
    ours, plain, start = (reference.load(model) for _ in range(3))
    torch.manual_seed(0)
    for parameter in start.parameters():
        parameter.data.mul_(1 + 0.3 * torch.randn_like(parameter))
    batch, task = one_batch(tmp_path, model, records, "dpo", share_context=sharing), Dpo(0.3, loss, sft_weight)
    expected, margins = reference.dpo(plain, start, records, 0.3, loss, sft_weight)
    with torch.no_grad():
        _, outputs = sp_model_of(start, task=task)(batch=batch, scale=1.0)
    batch["reference"] = -torch.tensor(sum_by_example(batch, outputs["losses"].tolist()), dtype=torch.float64)

    found, outputs = sp_model_of(ours, task=task)(batch=batch, scale=1 / len(margins))
    reference.assert_same_gradients(reference.gradients(ours, found), reference.gradients(plain, expected))
    figures = task.summarize(list(task.results(batch, as_lists(outputs))))
    assert [found.item(), figures["loss"]] == pytest.approx([expected.item()] * 2, rel=1e-5)
    assert figures["reward_margin"] == pytest.approx(margins.mean().item(), abs=1e-5)
    assert figures["pair_accuracy"] == (margins > 0).double().mean()
