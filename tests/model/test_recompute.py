"""Groups of layers that keep only their input."""

import itertools

import pytest
import torch

from tests.model.test_schedule import Counting, with_lora
from tests.support import reference
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import example, tiny_config, tiny_model, varied_examples
from ulysft.model.forward.offload import ActivationOffloader
from ulysft.model.forward.recompute import (
    RecomputeGroups,
    SavedSizes,
    plan_recompute_groups,
    recompute_count_for_least_memory,
)
from ulysft.model.tracing.model_spec import trace_model


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    model = tiny_model(folder / "model", num_hidden_layers=7, head_dim=4)
    return model, one_batch(folder, model, varied_examples())


@pytest.mark.parametrize(("count", "keep", "offload"), list(itertools.product([1, 4, 7], *[[True, False]] * 2)))
def test_the_gradients_are_exact(deep, count, keep, offload):
    assert_exact(*deep, varied_examples(), recompute=count, keep_attention=keep, offload=offload, tile=40)


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen3_5_moe", "deepseek_v3"])
def test_with_every_kind_of_layer(tmp_path, family):
    """All layers in one group. Gemma 4's have inputs of their own that learn."""
    model = tiny_model(tmp_path / "model", family)
    batch, plain = one_batch(tmp_path, model, varied_examples()), reference.load(model)
    long = sp_model_of(ours := reference.load(model), offload=True, tile=40, piece=16)
    long.recompute_groups = RecomputeGroups([long.layer_indexes], [])
    expected = reference.gradients(plain, reference.answer_loss(plain, varied_examples()))
    reference.assert_same_gradients(reference.gradients(ours, loss_of(long, batch)), expected)


def test_32_layers_hold_11_tensors_and_fewer_recomputed_never_hold_less():
    model_spec, layers = trace_model(tiny_config(num_hidden_layers=32, head_dim=4)), range(32)
    peaks = [
        plan_recompute_groups(model_spec, layers, count, True).peak([SavedSizes(1, 1)] * 32) for count in range(33)
    ]
    assert peaks[:3] == [64, 63, 61] and peaks == sorted(peaks, reverse=True)
    assert peaks[-1] == 11 and recompute_count_for_least_memory(model_spec, layers, True) == peaks.index(11)


def test_attention_runs_twice_in_the_recomputed_layers_only(tmp_path, deep):
    kernel, records = Counting(), [example(40, 4, 0)]
    assert_exact(deep[0], one_batch(tmp_path, deep[0], records), records, kernel, recompute=4)
    assert (kernel.forwards.count(40), kernel.backwards.count(40)) == (6 + 4, 6)


def test_the_offloader_holds_what_was_planned(deep, monkeypatch):
    used, push = [], ActivationOffloader.push
    monkeypatch.setattr(
        ActivationOffloader, "push", lambda self, kept: used.append(self._used_bytes) or push(self, kept)
    )
    long, all_kept = (sp_model_of(reference.load(deep[0]), offload=True, tile=99, recompute=n) for n in (7, 0))
    loss_of(long, deep[1]).backward()
    all_kept.reset_offloader(deep[1]["input_ids"].shape[1])
    planned = len(long.offloader._host_bytes)
    assert 0.95 * planned < max(used) <= planned < 0.4 * len(all_kept.offloader._host_bytes)


def test_frozen_lower_layers_are_in_no_group(deep):
    found = []
    for count in (0, 3):
        torch.manual_seed(0)
        model = with_lora(deep[0], target_modules=r".*layers\.[35]\..*_proj", dropout=0.2)
        long = sp_model_of(model, recompute=count, tile=40)
        found.append(reference.gradients(model, loss_of(long, deep[1])))
    assert long.recompute_groups == ([[3, 4], [5]], [6])
    torch.testing.assert_close(*found, rtol=0, atol=0)
