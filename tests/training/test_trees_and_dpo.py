"""Trees and DPO through the real command, on 2 and 3 ranks: every gradient against plain Transformers."""

import json
import random

import pytest

from tests.support import reference
from tests.support.ranks import metrics
from tests.support.tiny import tiny_model
from tests.support.trained import LORA, Trained, train_together
from tests.support.trees import each_turn_once, random_pairs, random_tree

pytestmark = pytest.mark.slow

TREE, ONCE, DPO = "data.share_context=tree", "data.repeated_turns=once", "task=dpo"
IPO = ("dpo.loss=ipo", "dpo.sft_weight=0.5")
RECORDS = random_tree(random.Random(26), records=14, longest=9)
PAIRS = random_pairs(random.Random(5), records=5)
ROW = max(len(record["labels"]) for record in RECORDS) + 10
SPLIT = f"data.seq_len={ROW}"
TREES = [
    (1, 2, "llama", (TREE, SPLIT)),
    (1, 2, "gpt_oss", (TREE, ONCE, SPLIT)),
    (1, 2, "qwen3_5", (TREE, LORA)),
    (1, 3, "llama", (TREE, ONCE, LORA, "data.streaming=true", SPLIT, "train.epochs=2")),
    (1, 3, "mistral", (TREE,)),
    (1, 3, "qwen3_5", (TREE, SPLIT, "train.micro_batch_size=2")),
]
PREFERENCES = [
    (1, 2, "llama", (DPO, "data.packing=false")),
    (2, 1, "mistral", (DPO, LORA, *IPO, "data.streaming=true", "data.seq_len=64", "train.epochs=2")),
    (1, 2, "qwen3_5", (DPO, LORA, TREE)),
    (1, 3, "llama", (DPO, LORA, TREE, *IPO)),
    (1, 3, "mistral", (DPO, "train.micro_batch_size=2")),
    (1, 3, "qwen3_5", (DPO, *IPO)),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    asked = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    made = {}
    for case in asked:
        (dp, sp, name, settings), folder = case, tmp_path_factory.mktemp(case[2])
        given = (*settings, f"data.eval={folder / 'data.jsonl'}", "train.eval_every=1", "train.global_batch_size=6")
        model, records = tiny_model(folder / "model", name), PAIRS if DPO in settings else RECORDS
        made[case] = Trained(folder, model, records, dp, sp, "zero3_ulysses", *given, main=None)
    for ranks in {dp * sp for dp, sp, *_ in made}:
        train_together(ranks, [run for (dp, sp, *_), run in made.items() if dp * sp == ranks])
    return made


def describe(case):
    return " ".join([f"{case[0]}x{case[1]}", case[2], *case[3]])


@pytest.mark.parametrize("case", TREES, ids=describe)
def test_a_tree(runs, case):
    (run := runs[case]).read()
    model = run.before()
    run.assert_exact(model, reference.answer_loss(model, each_turn_once(RECORDS) if ONCE in case[3] else RECORDS))
    assert ONCE in case[3] or run.record["examples"] == len(RECORDS)
    assert run.record["tokens"] < 0.7 * sum(len(record["labels"]) for record in RECORDS)
    assert SPLIT not in case[3] or run.record["tokens"] > ROW
    results = [json.loads(line) for line in (run.out / "eval/step-1.jsonl").read_text().splitlines()]
    alone = [reference.answer_loss(model, [record]).item() for record in RECORDS]
    assert [result["loss"] for result in results] == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("case", PREFERENCES, ids=describe)
def test_dpo(runs, case):
    (run := runs[case]).read()
    model, settings = run.before(), {"loss": "ipo", "sft_weight": 0.5} if IPO[0] in case[3] else {}
    loss, margins = reference.dpo(model, reference.load(run.model), PAIRS, **settings)
    run.assert_exact(model, loss)
    assert run.record["examples"] == len(margins) and margins.abs().min() > 1e-4
    expected = {
        "loss": loss.item(),
        "reward_margin": margins.mean().item(),
        "pair_accuracy": (margins > 0).double().mean().item(),
    }
    evaluation = metrics(run.out, "eval_loss")[0]
    assert {name: run.record[name] for name in expected} == pytest.approx(expected, abs=1e-5, rel=1e-5)
    assert {name: evaluation[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-5, rel=1e-5)
    assert metrics(run.out)[0]["reward_margin"] == pytest.approx(0, abs=1e-6)
