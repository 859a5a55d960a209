"""Layers that keep their activations: their gradients are the same, and they repeat no work."""

from collections import defaultdict

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.model.test_schedule import with_lora
from tests.support import reference
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import example, tiny_model, varied_examples
from ulysft.model.gradients import add_product

ALL = 99


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=4)


@pytest.mark.parametrize(
    "memory",
    [
        {"keep_activations": ALL},
        {"keep_activations": ALL, "tile": 1000, "head_groups": 9},
        {"keep_activations": ALL, "offload": True, "keep_attention": False},
        {"keep_activations": 1},
        {"keep_activations": ALL, "recompute": 2},
    ],
    ids=str,
)
def test_gradients_equal_plain_transformers_beside_other_memory_settings(tmp_path, llama, memory):
    assert_exact(llama, one_batch(tmp_path, llama, varied_examples()), varied_examples(), **memory)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "deepseek_v3", "qwen3_5", "qwen3_5_moe", "gemma4"])
def test_gradients_equal_plain_transformers_with_experts_deltanet_and_learned_inputs(tmp_path, family):
    model = tiny_model(tmp_path / "model", family)
    batch = one_batch(tmp_path, model, varied_examples())
    assert_exact(model, batch, varied_examples(), keep_activations=ALL, tile=40, piece=16)


def test_gradients_with_lora_dropout_equal_plain_transformers_under_the_same_masks(tmp_path, llama):
    record = example(30, range(1, 30), 0)
    ours, plain = (with_lora(llama, dropout=0.3) for _ in range(2))
    plain.load_state_dict(ours.state_dict())
    masks = defaultdict(list)

    def dropouts(model):
        return [(name, module) for name, module in model.named_modules() if isinstance(module, torch.nn.Dropout)]

    for name, module in dropouts(ours):
        module.register_forward_hook(lambda _, __, out, name=name: masks[name].append((out != 0).flatten(0, -2)))
    loss = loss_of(sp_model_of(ours, keep_activations=ALL), one_batch(tmp_path, llama, [record]))
    for name, module in dropouts(plain):
        mask = torch.cat(masks[name])
        assert 0.6 < mask.float().mean() < 0.8
        # The last layer leaves out the last token, which predicts nothing.
        mask = torch.nn.functional.pad(mask, (0, 0, 0, 30 - len(mask)))
        module.forward = lambda x, mask=mask: x * mask / 0.7
    expected = reference.gradients(plain, reference.answer_loss(plain, [record]))
    reference.assert_same_gradients(reference.gradients(ours, loss), expected)


def test_the_backward_pass_repeats_no_matrix_product(tmp_path, llama):
    """Each product of the forward pass has one for its input's gradient, and one for its weight's."""
    batch = one_batch(tmp_path, llama, [example(200, 1, 0)])

    def backward_over_forward(keep_activations):
        long, flops = sp_model_of(reference.load(llama), keep_activations=keep_activations, tile=1000), []
        with FlopCounterMode(display=False) as counter:
            loss = loss_of(long, batch)
            flops.append(counter.get_total_flops())
            loss.backward()
            flops.append(counter.get_total_flops() - flops[0])
        return flops[1] / flops[0]

    assert backward_over_forward(ALL) == pytest.approx(2, abs=0.02) and backward_over_forward(0) > 2.5


@pytest.mark.gpu
def test_a_gpu_adds_a_bf16_product_to_a_float32_sum_in_place():
    left, right = torch.randn(2, 256, 256, device="cuda").bfloat16()
    first = add_product(None, left.T, right, torch.float32)
    assert add_product(first, left.T, right, torch.float32) is first
    assert reference.relative(first, 2 * left.T.double() @ right.double()) < (1e-2 if torch.version.hip else 1e-5)
