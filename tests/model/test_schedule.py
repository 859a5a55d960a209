"""The layer schedule: what it computes, what it skips and what it holds."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import reference
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import example, tiny_config, tiny_model, varied_examples
from ulysft import load_config
from ulysft.batch import Segment
from ulysft.config.schema import MemorySettings
from ulysft.errors import UserError
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.model.forward.offload import ActivationOffloader
from ulysft.model.lora.adapters import add_lora
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity_check import made_up_batch
from ulysft.model.tracing.model_spec import trace_model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_model(folder / "model", num_hidden_layers=3)
    return model, one_batch(folder, model, varied_examples())


class Counting(CpuKernel):
    def __init__(self):
        self.forwards, self.backwards = [], []

    def forward(self, q, *rest):
        self.forwards.append(len(q))
        return super().forward(q, *rest)

    def backward(self, dout, *rest):
        self.backwards.append(len(dout))
        return super().backward(dout, *rest)


def with_lora(folder, loading=None, **lora):
    config = load_config(None, {"lora": {"r": 4} | lora})
    model = add_lora(reference.load(folder, **loading or {}), config, torch.float32).train()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    return model


@pytest.mark.parametrize(
    ("keep", "offload", "groups", "tile"), list(itertools.product([True, False], [True, False], [1, 9], [7, 1000]))
)
def test_memory_settings_leave_the_gradients_alone(llama, keep, offload, groups, tile):
    memory = {"keep_attention": keep, "offload": offload, "head_groups": groups, "tile": tile, "head_tile": tile}
    assert_exact(*llama, varied_examples(), **memory)


@pytest.mark.parametrize(("keep", "forwards"), [(True, [40, 40, 4]), (False, [40, 40, 4, 4, 40, 40])])
def test_attention_runs_once_and_in_the_last_layer_only_at_labels(tmp_path, llama, keep, forwards):
    kernel, records = Counting(), [example(40, 4, 0)]
    assert_exact(llama[0], one_batch(tmp_path, llama[0], records), records, kernel, keep_attention=keep)
    # The last layer's queries see their own four keys in one block, and the earlier ones in another.
    assert kernel.forwards == [n for rows in forwards for n in [rows] * (2 if rows == 4 else 1)]
    assert kernel.backwards == [4, 4, 40, 40]


def test_layers_below_the_lowest_trainable_one_run_no_backward(tmp_path, llama):
    kernel = Counting()
    long = sp_model_of(with_lora(llama[0], target_modules=r".*layers\.1\..*_proj"), kernel)
    loss_of(long, one_batch(tmp_path, llama[0], [example(40, 4, 0)])).backward()
    assert kernel.backwards == [4, 4, 40]


@pytest.mark.parametrize("keep", [True, False])
def test_the_bytes_that_go_through_the_offloader(tmp_path, llama, monkeypatch, keep):
    records, stored, fetched, store, load = (
        [example(40, 4, 0)],
        [],
        [],
        ActivationOffloader.store,
        ActivationOffloader.load,
    )
    monkeypatch.setattr(
        ActivationOffloader, "store", lambda self, tensor: stored.append(tensor.nbytes) or store(self, tensor)
    )
    monkeypatch.setattr(
        ActivationOffloader, "load", lambda self, place: fetched.append(place.nbytes) or load(self, place)
    )
    assert_exact(llama[0], one_batch(tmp_path, llama[0], records), records, offload=True, keep_attention=keep)
    inputs = 3 * 40 * 36 * 4
    attention = (40 + 40 + 4) * 9 * (8 + 1) * 4 if keep else 0  # the output and its log-sum-exp
    assert sum(stored) == inputs + attention
    assert sum(fetched) == 2 * inputs + attention  # an input is let go of while attention runs


@pytest.mark.parametrize("recompute", [0, 3])
def test_recomputing_replays_dropout(llama, recompute):
    """The gradient is that of the very function that the forward pass computed."""
    model = with_lora(llama[0], dropout=0.3).double()
    long, batch = sp_model_of(model, recompute=recompute), llama[1]
    loss = loss_of(long, batch)
    assert loss_of(long, batch, seed=1) != loss
    loss_of(long, batch).backward()
    trained = [(p, p.detach().clone(), torch.randn_like(p)) for p in model.parameters() if p.requires_grad]

    def moved(distance):
        for parameter, start, direction in trained:
            parameter.data = start + distance * direction
        return loss_of(long, batch).item()

    slope = sum((parameter.grad * direction).sum() for parameter, _, direction in trained).item()
    assert (moved(1e-4) - moved(-1e-4)) / 2e-4 == pytest.approx(slope, rel=1e-2)


def test_nothing_is_read_back_from_the_device(llama):
    """Meta tensors hold no values, so any `.item()`, `.cpu()` or data-dependent shape would raise."""

    class Shapes(CpuKernel):
        def forward(self, q, *rest):
            return torch.empty_like(q), torch.empty_like(q[..., 0])

        def backward(self, dout, q, k, v, *rest):
            return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)

    model = reference.load(llama[0]).to("meta")
    loss_of(sp_model_of(model, Shapes(), offload=True, tile=64, recompute=2), llama[1]).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_no_tensor_grows_with_the_length_squared_or_times_the_vocabulary(llama):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    long = sp_model_of(reference.load(llama[0]), tile=256, head_tile=256)
    with Largest() as largest:
        loss_of(
            long, made_up_batch(torch.ones(1024, dtype=torch.long), [Segment(0, 1024)], torch.arange(1023))
        ).backward()
    assert largest.elements == 1024 * 9 * 8


def test_a_packed_neighbour_changes_nothing(llama):
    long, batch = sp_model_of(reference.load(llama[0])), llama[1]
    changed = batch["input_ids"].clone()
    lone = next(one for one in batch["segments"] if one.length == 53)
    changed[0, lone.start] += 1
    with torch.no_grad():
        before, after = (
            long(batch=batch | {"input_ids": ids}, scale=1.0)[1]["losses"] for ids in (batch["input_ids"], changed)
        )
    inside = (batch["targets"] >= lone.start) & (batch["targets"] < lone.stop)
    assert torch.equal(before[~inside], after[~inside]) and (before[inside] != after[inside]).all()


def test_no_exchange_passes_two_to_the_31_elements():
    model = trace_model(tiny_config(hidden_size=4096, num_attention_heads=32, num_key_value_heads=8, head_dim=128))
    assert MemoryConfig.choose(MemorySettings(head_groups=1), model, tokens=2**23, sp=8, gpu=True).head_groups == 4
    with pytest.raises(UserError, match=r"Lower data\.seq_len"):
        MemoryConfig.choose(MemorySettings(), model, tokens=2**24, sp=8, gpu=True)
