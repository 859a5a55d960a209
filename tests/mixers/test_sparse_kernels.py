"""The PyTorch kernels of indexed attention, their start-up check, and the choice of a kernel.

Triton's kernels are tested in tests/cuda/test_sparse_kernels.py.
"""

import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ulysft.mixers.sparse.kernels import choice, torch_kernels
from ulysft.mixers.sparse.kernels.base import ScoreSizes, SparseSizes
from ulysft.mixers.sparse.kernels.check import check_score_kernel, check_sparse_kernel
from ulysft.mixers.sparse.kernels.torch_kernels import TorchScoreKernel, TorchSparseKernel
from ulysft.mixers.sparse.kernels.views import is_start_of
from ulysft.planning.trace import MemoryMeter

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
GROUPED = SparseSizes(heads=6, kv_heads=2, key_dim=12, value_dim=20, lists=1, keys_per_query=64, values_in_keys=False)
LIST_FOR_EACH = GROUPED._replace(lists=2, value_dim=12)
LATENT = GROUPED._replace(kv_heads=1, value_dim=8, values_in_keys=True)
RELU, BLOCKS = ScoreSizes(heads=3, dim=12, block_size=None), ScoreSizes(heads=3, dim=12, block_size=5)


@pytest.fixture(params=["one tile", "several tiles"])
def tiles(request, monkeypatch):
    if request.param == "several tiles":
        monkeypatch.setattr(torch_kernels, "CPU_TILE_ELEMENTS", 8000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [GROUPED, LIST_FOR_EACH, LATENT, LATENT._replace(kv_heads=2, value_dim=12)])
def test_attention_and_its_gradients_match_the_definition(tiles, sizes, dtype):
    assert check_sparse_kernel(TorchSparseKernel(), CPU, dtype, sizes) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sizes", [RELU, BLOCKS])
def test_the_scores_match_the_definition(tiles, sizes, dtype):
    assert check_score_kernel(TorchScoreKernel(), CPU, dtype, sizes) is None


def test_there_may_be_no_keys_at_all():
    q, no_keys, indexes = torch.ones(5, 4, 8), torch.ones(0, 1, 8), torch.zeros(5, 1, 0, dtype=torch.int32)
    out, lse = TorchSparseKernel().forward(q, no_keys, no_keys, indexes, 1.0)
    dq = TorchSparseKernel().backward(q, q, no_keys, no_keys, indexes, out, lse, 1.0, no_keys, no_keys)
    assert not out.any() and not dq.any() and (lse == -torch.inf).all()
    assert TorchScoreKernel().relu_scores(q, torch.ones(5, 4), no_keys[:, 0]).shape == (5, 0)
    assert TorchScoreKernel().block_scores(q, no_keys).shape == (5, 4, 0)


def test_only_the_first_elements_of_the_same_keys_count_as_values_in_the_keys():
    k = torch.zeros(6, 2, 8)
    assert is_start_of(k, k) and is_start_of(k[..., :5], k) and is_start_of(k[:, 0, None, :5], k[:, :1])
    assert not is_start_of(k.clone(), k) and not is_start_of(k[..., 3:], k) and not is_start_of(k[::2], k[:3])


def forward_with(change):
    """Return a kernel whose forward pass is `change(right_forward, q, k, v, indexes, scale)`."""
    kernel = TorchSparseKernel()
    kernel.forward = lambda *arguments: change(TorchSparseKernel().forward, *arguments)
    return kernel


def stops_at_the_first_gap(forward, q, k, v, indexes, scale):
    return forward(q, k, v, indexes.where((indexes < 0).cumsum(-1) == 0, -1), scale)


def uses_only_the_first_list(forward, q, k, v, indexes, scale):
    return forward(q, k, v, indexes[:, :1], scale)


def ignores_strides(forward, q, k, v, indexes, scale):
    return forward(q, k.as_strided(k.shape, k.contiguous().stride()), v, indexes, scale)


def gives_an_empty_list_a_finite_lse(forward, *arguments):
    out, lse = forward(*arguments)
    return out, lse.nan_to_num()


def overflows(forward, *arguments):
    out, lse = forward(*arguments)
    return out, lse.exp().log()


class OverwritesTheGradients(TorchSparseKernel):
    def backward(self, *arguments):
        return super().backward(*arguments[:-1], arguments[-1].zero_())


class IgnoresTheSink(TorchSparseKernel):
    def backward(self, dout, q, k, v, indexes, out, lse, scale, dk, dv):
        return super().backward(dout, q, k, v, indexes, *self.forward(q, k, v, indexes, scale), scale, dk, dv)


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (forward_with(stops_at_the_first_gap), "its output"),
        (forward_with(uses_only_the_first_list), "its output"),
        (forward_with(ignores_strides), "on views of larger tensors"),
        (forward_with(gives_an_empty_list_a_finite_lse), "a query without keys"),
        (forward_with(overflows), "with large attention scores"),
        (OverwritesTheGradients(), "its dv"),
        (IgnoresTheSink(), "with an attention sink"),
    ],
)
def test_the_check_finds_a_faulty_attention_kernel(kernel, problem):
    assert problem in check_sparse_kernel(kernel, CPU, torch.bfloat16, LIST_FOR_EACH)


@pytest.mark.parametrize("sizes", [RELU, BLOCKS])
def test_the_check_finds_rounded_scores_and_blocks_that_are_padded_with_zeros(sizes):
    class Faulty(TorchScoreKernel):
        def relu_scores(self, *arguments):
            return super().relu_scores(*arguments).bfloat16().float()

        def block_scores(self, *arguments):
            return super().block_scores(*arguments).clamp(min=0)

    assert "relative error" in check_score_kernel(Faulty(), CPU, torch.bfloat16, sizes)


@pytest.mark.parametrize(
    ("choose", "sizes", "fallback"),
    [(choice.choose_sparse_kernel, LATENT, TorchSparseKernel), (choice.choose_score_kernel, RELU, TorchScoreKernel)],
)
def test_only_a_gpu_that_could_use_triton_is_warned_when_it_is_missing(monkeypatch, capsys, choose, sizes, fallback):
    for name in ("triton_attention", "triton_scores"):
        monkeypatch.delitem(sys.modules, f"ulysft.mixers.sparse.kernels.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert type(choose(CPU, torch.bfloat16, sizes)) is type(choose(CUDA, torch.float32, sizes)) is fallback
    assert capsys.readouterr().err == ""
    assert type(choose(CUDA, torch.bfloat16, sizes)) is fallback
    assert "cannot be computed with Triton: ModuleNotFoundError" in capsys.readouterr().err


def test_the_doctor_reports_whether_the_kernels_are_right(monkeypatch):
    def levels():
        attention = choice.report_on_sparse_kernels(CPU, torch.float32, GROUPED)
        return [report.level for report in (*attention, *choice.report_on_score_kernels(CPU, torch.float32, RELU))]

    assert levels() == ["ok", "ok"]
    monkeypatch.setattr(TorchScoreKernel, "relu_scores", lambda self, q, weights, keys: q[:, 0] @ keys.T)
    assert levels() == ["ok", "fail"]


def calls_of(sparse_kernel, score_kernel, sizes, queries, keys):
    """Return a function for each method of the kernels, which calls it on existing inputs on the meta device."""
    with torch.device("meta"):
        q, out = (torch.ones(queries, sizes.heads, dim) for dim in (sizes.key_dim, sizes.value_dim))
        k, dk = (torch.ones(keys, sizes.kv_heads, sizes.key_dim) for _ in range(2))
        v, dv = (torch.ones(keys, sizes.kv_heads, sizes.value_dim) for _ in range(2))
        indexes = torch.arange(sizes.keys_per_query, dtype=torch.int32).expand(queries, sizes.lists, -1)
        lse = weights = torch.ones(queries, sizes.heads)
    if sizes.values_in_keys:
        v, dv = k[..., : sizes.value_dim], dk[..., : sizes.value_dim]
    return {
        "forward": lambda: sparse_kernel.forward(q, k, v, indexes, 0.1),
        "backward": lambda: sparse_kernel.backward(out, q, k, v, indexes, out, lse, 0.1, dk, dv),
        "relu_scores": lambda: score_kernel.relu_scores(q, weights, k[:, 0]),
        "block_scores": lambda: score_kernel.block_scores(q, k[:, 0].unflatten(0, (-1, 16))),
    }


def peak_bytes(call):
    with MemoryMeter() as meter:
        call()
    return meter.peak


def test_the_work_and_the_memory_of_attention_do_not_depend_on_the_number_of_keys():
    def costs(keys):
        calls = calls_of(TorchSparseKernel(), None, GROUPED, queries=50, keys=keys)
        with FlopCounterMode(display=False) as counter:
            calls["forward"]()
            calls["backward"]()
        return counter.get_total_flops(), peak_bytes(calls["forward"]), peak_bytes(calls["backward"])

    assert min(costs(64)) > 0 and costs(64) == costs(2**22)


@pytest.mark.parametrize("sizes", [GROUPED, LATENT])
def test_temporary_tensors_are_bounded_and_the_traced_kernels_allocate_the_same(sizes):
    queries, keys = 4000, 512
    real = calls_of(TorchSparseKernel(), TorchScoreKernel(), sizes, queries, keys)
    traced = calls_of(choice.traced_sparse_kernel(False), choice.traced_score_kernel(False), sizes, queries, keys)
    tile_bytes = torch_kernels.CPU_TILE_ELEMENTS * torch.float32.itemsize
    for name, call in real.items():
        results = call()
        result_bytes = sum(result.nbytes for result in results) if name == "forward" else results.nbytes
        peak = peak_bytes(call)
        assert 0 < peak - result_bytes < 4 * tile_bytes, name
        assert peak_bytes(traced[name]) == peak, name
