import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.attention import contracts
from tests.support.alone import assert_exact, one_batch
from tests.support.tiny import tiny_model, varied_examples
from ulysft.attention import choice, kernels
from ulysft.attention.calls import Call
from ulysft.errors import UserError

CPU = torch.device("cpu")
SHAPE = {"heads": 4, "kv_heads": 2, "head_dim": 64}
ADAPTERS = {
    "flash-attn": kernels.FlashAttnKernel,
    "flash": kernels.TorchFlashKernel,
    "cudnn": lambda: kernels.CudnnKernel(shortest=2),
    "efficient": kernels.EfficientKernel,
}


@pytest.fixture
def by_contract(monkeypatch):
    monkeypatch.setattr(kernels, "aten", contracts.Aten())
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", contracts.FLASH_ATTN)


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("call_elements", [2**28, 8 * 9 * 20])
def test_gradients_through_each_gpu_adapter(tmp_path, by_contract, adapter, call_elements):
    model, records = tiny_model(tmp_path / "model", "gemma3"), varied_examples()
    assert_exact(model, one_batch(tmp_path, model, records), records, ADAPTERS[adapter](), call_elements=call_elements)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_each_gpu_adapter_passes_the_start_up_check(by_contract, adapter):
    assert choice.check(ADAPTERS[adapter](), CPU, torch.bfloat16, 4, 2, 16) is None


@pytest.mark.parametrize(
    ("adapter", "blocks", "causal", "window"),
    [
        ("flash", 3, True, 5),
        ("flash", 3, False, None),
        ("cudnn", 1, True, None),
        ("cudnn", 1, False, None),
        ("efficient", 1, True, None),
        ("efficient", 1, False, None),
    ],
)
def test_pytorch_takes_the_gpu_calls_on_fake_cuda_tensors(adapter, blocks, causal, window):
    kernel, keys = ADAPTERS[adapter](), 50 if causal else 70
    with FakeTensorMode():
        q, k = (torch.empty(n, heads, 64, dtype=torch.bfloat16, device="cuda") for n, heads in ((50, 4), (keys, 2)))
        starts = torch.empty(blocks + 1, dtype=torch.int32, device="cuda")
        call = Call(slice(0, 50), slice(0, keys), causal, window, blocks, starts, starts, 50, keys)
        out, lse = kernel.forward(q, k, k, call, 0.1)
        grads = kernel.backward(out, q, k, k, out, lse, call, 0.1)
    assert (out.shape, out.device.type, lse.shape, lse.dtype) == (q.shape, "cuda", (50, 4), torch.float32)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


class WrongBackward(kernels.CpuKernel):
    title = "a faulty one"

    def backward(self, *args):
        dq, dk, dv = super().backward(*args)
        return dq, dk * 1.01, dv


class Crashing(kernels.CpuKernel):
    title = "a crashing one"

    def forward(self, *args):
        raise RuntimeError("no kernel image is available")


def test_auto_moves_past_kernels_that_fail_and_says_so(monkeypatch):
    monkeypatch.setattr(choice, "candidates", lambda *_: [WrongBackward, Crashing, kernels.CpuKernel])
    monkeypatch.setattr(choice, "_TIMED_TOKENS", 64)
    warnings = []
    verdicts = choice.survey(CPU, torch.float32, **SHAPE)
    assert type(choice.choose(verdicts, warnings.append)) is kernels.CpuKernel
    assert "its dk is off by 1.0e-02" in warnings[0] and "no kernel image" in warnings[1]
    with pytest.raises(UserError, match="No attention kernel passed"):
        choice.choose(verdicts[:2], warnings.append)


def test_auto_takes_the_fastest_that_passed():
    slow, fast = kernels.CpuKernel(), kernels.CpuKernel()
    verdicts = [choice.Verdict("a", "a", None, slow, 2.0), choice.Verdict("b", "b", None, fast, 1.0)]
    assert choice.choose(verdicts, print) is fast


def test_a_gpu_kernel_is_refused_on_a_cpu():
    with pytest.raises(UserError, match=r"model\.attention=flash does not run on cpu"):
        choice.survey(CPU, torch.float32, setting="flash", **SHAPE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_every_installed_kernel_passes_on_this_gpu(dtype, head_dim):
    verdicts = choice.survey(torch.device("cuda", 0), dtype, **SHAPE | {"head_dim": head_dim})
    assert {verdict.title: verdict.problem for verdict in verdicts if verdict.installed and verdict.problem} == {}
