"""Each newer kind of mixer through the real command on 2 and 3 ranks, on a tree beside packed examples.

`test_models.py` has these models on 2 ranks with one shared prefix, and checks their exports.
"""

import random

import pytest
import torch

from tests.support import reference, tiny_recurrent, tiny_sparse
from tests.support.tiny import example, tiny_model, tiny_tokenizer
from tests.support.trained import LORA, Trained, train_together
from tests.support.trees import random_pairs, random_tree
from ulysft.model.hf.quantization import nf4_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FOUR_BIT = "model.load_in_4bit=true"
REWARD = "task=reward"
ADDED_TOKEN = "model.add_tokens=[zz]"
EXPERTS = "lora.target_modules=[all-linear,experts]"
SAVING_MEMORY = ("memory.head_groups=2", "memory.offload_activations=true", "memory.recompute_layers=true")
FAMILIES = (*tiny_recurrent.CONFIGS, *tiny_sparse.CONFIGS, "gemma4_e2b", "gemma2", "llama4")
# Transformers, the reference here, cannot quantize experts. test_experts.py checks the quantized ones.
OTHER_LORA_SETTINGS = {"granitemoehybrid": (FOUR_BIT, "model.quantize_experts=false"), "llama4": (EXPERTS,)}
CASES = [
    *((3, family, ()) for family in FAMILIES),
    *((2, family, (LORA, *SAVING_MEMORY, *OTHER_LORA_SETTINGS.get(family, ()))) for family in FAMILIES),
    (2, "llama4_multimodal", (REWARD,)),
    (2, "qwen4_moe", (ADDED_TOKEN,)),  # Its table of n-grams is larger than the vocabulary that has to grow.
]

# The longest example is at least seven times as long as a window, a chunk, or the list of keys that a query selects.
ATTENTION_RECORDS = [
    *random_tree(random.Random(26), records=14, longest=9),
    example(61, [1, 30, 59, 60], 1),
    example(9, 2, 2),
]
# The longest example is more than one piece of a scan. Two of its three forks are closer than a convolution is long.
_LONGEST = example(560, 9, 0)
RECURRENT_RECORDS = [
    _LONGEST,
    *(example(fork + 20, 5, fork, _LONGEST["input_ids"][:fork]) for fork in (150, 152, 530)),
    example(70, 9, 1),
    example(10, 3, 2),
]
PAIRS = random_pairs(random.Random(5), records=5)


def records_for(family, settings):
    if REWARD in settings:
        return PAIRS
    return RECURRENT_RECORDS if family in tiny_recurrent.CONFIGS else ATTENTION_RECORDS


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """The cases that were selected, in one launch for each number of ranks."""
    selected = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    trained = {}
    for case in selected:
        sp, family, settings = case
        folder = tmp_path_factory.mktemp(family)
        model, records = tiny_model(folder / "model", family), records_for(family, settings)
        if ADDED_TOKEN in settings:
            tiny_tokenizer(model)
        if REWARD not in settings:
            tile = 200 if records is RECURRENT_RECORDS else 40
            settings = ("data.share_context=tree", "data.seq_len=1024", f"memory.tile={tile}", *settings)
        trained[case] = Trained(folder, model, records, 1, sp, "zero3_ulysses", *settings, main=None)
    for ranks in {sp for sp, _, _ in trained}:
        train_together(ranks, [run for (sp, _, _), run in trained.items() if sp == ranks])
    return trained


@pytest.mark.parametrize("case", CASES, ids=lambda case: " ".join([case[1], f"sp={case[0]}", *case[2][:1]]))
def test_every_gradient_is_that_of_plain_transformers(runs, case):
    """The reference loads the first step's export. So its loss equals the second step's only if that is right too."""
    run, (_, family, settings) = runs[case], case
    run.read()
    if REWARD in settings:
        model = run.before(reward=True)
        pairs = [[answer["input_ids"] for answer in pair] for pair in reference.answers_of(PAIRS)]
        run.assert_exact(model, reference.pair_loss(model, pairs))
        return
    records = records_for(family, settings)
    four_bit = {"quantization_config": nf4_config(torch.float32, ["lm_head"]), "device_map": "cpu"}
    run.assert_answers_exact(records, **four_bit if FOUR_BIT in settings else {})
    assert run.record["tokens"] < 0.8 * sum(len(record["labels"]) for record in records)
    assert EXPERTS not in settings or any(".experts." in name for name in run.gradients)
