"""Recent models through the real command under ZeRO-3, packed and with a shared trunk: gradients, and the export."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference
from tests.support.ranks import metrics
from tests.support.tiny import FAMILIES, MODELS, tiny_model, varied_examples
from tests.support.trained import LORA, SHARED, Trained, train_together
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export

# The first test is not charged for training all the models. Those launches have their own limit, which grows with them.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600, func_only=True)]

OFFLOADED = ("memory.offload_activations=true", "memory.head_groups=2")
# The multimodal forms of Qwen3.5 and of Gemma 4 with experts stand for their language models too.
_COVERED = (*FAMILIES, "gemma3_multimodal", "gemma4_moe", "qwen3_5", "qwen3_5_moe")
# A dense model, experts, sinks, latent attention, embeddings for each layer, and both layouts of DeltaNet.
_KINDS = ("phi4", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4", "qwen3_5_multimodal", "qwen3_next")
CASES = [
    *((2, name, ()) for name in MODELS if name not in _COVERED),
    *((2, name, (LORA, *OFFLOADED)) for name in _KINDS),
    # The hybrids have 3 key heads and 4 attention heads. On 4 ranks, one has no head to scan.
    (3, "qwen3_5", ("memory.keep_attention=false",)),
    (3, "gpt_oss", ()),
    (4, "qwen3_5_moe", (*OFFLOADED, "memory.recompute_layers=true")),
    # Teams of ranks share heads: with windows and sinks, and with values of another size than keys.
    (3, "deepseek_v3", ("memory.recompute_layers=true", LORA)),
    (4, "gemma3", OFFLOADED),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    asked = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    made = {}
    for sp, name, settings in dict.fromkeys(asked):
        folder = tmp_path_factory.mktemp(name)
        model = tiny_model(folder / "model", name)
        given = (SHARED, "data.seq_len=110", *settings)
        if settings:  # between the steps, too
            given += (f"data.eval={folder / 'data.jsonl'}", "train.eval_every=1")
        made[sp, name, settings] = Trained(folder, model, varied_examples(), 1, sp, "zero3_ulysses", *given, main=None)
    for ranks in {sp for sp, _, _ in made}:
        train_together(ranks, [run for (sp, _, _), run in made.items() if sp == ranks])
    return made


def describe(case):
    return " ".join([case[1], f"sp={case[0]}", *case[2][:1]])


@pytest.mark.parametrize("case", CASES, ids=describe)
def test_gradients_and_export(runs, case, tmp_path):
    run = runs[case]
    run.read()
    run.assert_answers_exact(varied_examples())

    if case[2]:
        (evaluation,) = (line for line in metrics(run.out, "eval_loss") if line["step"] == 1)
        assert evaluation["eval_loss"] == pytest.approx(run.record["loss"], rel=1e-5)

    last, whole = Checkpoint.read(run.out / "checkpoints/step-2"), run.out / "final"
    if run.lora:
        trained = reference.load(whole, base=run.model)
        export(last, whole := tmp_path / "merged", merge=True)
    else:
        trained = reference.load(run.model)
        report = trained.load_state_dict({name: last.tensor(name) for name in last.shapes}, strict=False)
        assert not report.unexpected_keys
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (run.model, whole))
    assert {key: one.shape for key, one in after.items()} == {key: one.shape for key, one in before.items()}
    ids = torch.tensor([varied_examples()[3]["input_ids"]])
    logits, expected, base = (
        one(input_ids=ids).logits.detach() for one in (reference.load(whole), trained, reference.load(run.model))
    )
    assert reference.relative(logits, expected) < 1e-5 < 1e-3 < reference.relative(base, expected)


@pytest.mark.parametrize("case", [(2, "mixtral", ())], ids=describe)
def test_the_logged_load_is_the_routers(runs, case):
    """In the first step and layer, where a shared document is routed once. The last layer is left out."""
    model, counts = reference.load(runs[case].model), torch.zeros(4)
    for number, record in enumerate(varied_examples()):
        logits = model(input_ids=torch.tensor([record["input_ids"]]), output_router_logits=True).router_logits[0]
        counts += logits[23 if number in (1, 2) else 0 :].topk(2).indices.flatten().bincount(minlength=4)
    first = metrics(runs[case].out)[0]
    assert counts.sum() == 2 * first["tokens"]
    # Up to a token of padding for each row is routed too.
    assert first["expert_load"] == pytest.approx((counts.max() / counts.mean()).item(), abs=0.03)
    assert first["expert_load"] > 1.1 and first["experts_unused"] == 0
    assert json.loads((runs[case].out / "final/config.json").read_text())["output_router_logits"] is False
