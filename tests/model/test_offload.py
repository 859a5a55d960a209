"""Offloaded activations, against a simulated CUDA stream. The `gpu` test has a real one."""

import inspect
import mmap
import textwrap

import pytest
import torch

from tests.model.simulated_cuda import SimulatedCuda
from tests.support import reference
from tests.support.alone import loss_of, one_batch, sp_model_of
from tests.support.tiny import tiny_model, varied_examples
from ulysft.errors import Failure
from ulysft.mixers.attention.torch_kernels import EfficientKernel
from ulysft.model import pinned_memory
from ulysft.model.forward import offload
from ulysft.model.forward.recompute import saved_bytes_by_layer

PIECE = 2 * mmap.PAGESIZE  # stands for 64 GiB; most kept tensors are larger


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_model(folder / "model", num_hidden_layers=3)
    plain = reference.load(model)
    expected = reference.gradients(plain, reference.answer_loss(plain, varied_examples()))
    return model, one_batch(folder, model, varied_examples()), expected


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(pinned_memory, "cuda", simulated := SimulatedCuda(most_registered=8 * PIECE))
    monkeypatch.setattr(pinned_memory, "_REGISTRATION_BYTES", PIECE)
    return simulated


def assert_exact_on(cuda, llama, **memory):
    """Two micro-batches in one block; then a step that is abandoned with a fetch under way, and a larger block."""
    folder, batch, expected = llama
    model = reference.load(folder)
    long = sp_model_of(model, offload=True, **memory)
    long.offloader.pins_memory = True
    for _ in range(2):
        reference.assert_same_gradients(reference.gradients(model, loss_of(long, batch)), expected)
    loss_of(long, batch)
    long.offloader.prefetch_next_layer()
    fetching = long.offloader.pop()
    long.reset_offloader(1000)
    del fetching
    reference.assert_same_gradients(reference.gradients(model, loss_of(long, batch)), expected)
    assert not cuda.faults
    return long


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize(("groups", "recompute"), [(1, 0), (3, 0), (3, 3)])
def test_gradients_are_exact_when_every_copy_is_as_late_as_it_may_be(cuda, llama, keep, groups, recompute):
    long = assert_exact_on(cuda, llama, keep_attention=keep, head_groups=groups, recompute=recompute)
    assert cuda.most_waiting > 1 and len(cuda.registered) > 8
    layer = saved_bytes_by_layer(long.model_spec, long.mixers, 1000, torch.float32)[0]
    held = 2 * layer.input + (layer.input if keep else 0) if recompute else 3 * sum(layer)
    assert sum(cuda.registered.values()) == held
    long.offloader._pinned.close()
    assert not cuda.registered


@pytest.mark.parametrize(
    ("owner", "name", "wait"),
    [
        (pinned_memory.PinnedBlock, "start_copy", "self._stream.wait_stream(cuda.current_stream(self._device))"),
        (pinned_memory.PinnedBlock, "wait", "cuda.current_stream(self._device).wait_event(copy_event)"),
        (pinned_memory, "_unpin", "stream.synchronize()"),
        (offload.ActivationOffloader, "finish_stores", "self.wait(pending.copy_event)"),
        (offload.SavedTensor, "take", "self._offloader.wait(self._copy_event)"),
    ],
)
def test_that_fails_without_any_one_of_the_waits(cuda, llama, monkeypatch, owner, name, wait):
    function, changed = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(wait) == 1
    exec(source.replace(wait, "pass"), function.__globals__, changed)
    monkeypatch.setattr(owner, name, changed[name])
    with pytest.raises(AssertionError, match=r"nan|unpinned under a copy"):
        assert_exact_on(cuda, llama)


def test_memory_that_cannot_be_pinned_is_explained_and_let_go(cuda, monkeypatch):
    register = cuda.cudaHostRegister
    monkeypatch.setattr(cuda, "cudaHostRegister", lambda *args: 2 if len(cuda.registered) == 3 else register(*args))
    offloader = offload.ActivationOffloader(torch.device("cpu"), enabled=True)
    offloader.pins_memory = True
    with pytest.raises(Failure, match=r"Cannot pin .* memory\.recompute_layers=true"):
        offloader.start_micro_batch(5 * PIECE)
    assert not cuda.registered


@pytest.mark.gpu
def test_the_pinned_block_on_a_gpu(llama, monkeypatch):
    monkeypatch.setattr(pinned_memory, "_REGISTRATION_BYTES", PIECE)
    model = reference.load(llama[0]).cuda()
    long = sp_model_of(model, EfficientKernel(), offload=True)
    found = reference.gradients(model, loss_of(long, llama[1]))
    assert long.offloader._pinned.bytes.numel() > PIECE
    reference.assert_same_gradients({name: grad.cpu() for name, grad in found.items()}, llama[2])
