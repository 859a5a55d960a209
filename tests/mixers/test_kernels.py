from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.support import reference
from tests.support.alone import assert_exact, one_batch
from tests.support.tiny import tiny_model, varied_examples
from ulysft.batch import Segment
from ulysft.errors import UserError
from ulysft.mixers.attention import flash_kernels, kernel_choice, torch_kernels
from ulysft.mixers.attention.blocks import all_token_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import KernelCall, attend, attend_backward
from ulysft.mixers.attention.kernel_check import check_kernel

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
SHAPES = kernel_choice.KernelShapes(4, 2, 64, [Segment(0, 64)])
ADAPTERS = {
    "flash-attn 2": flash_kernels.Flash2Kernel,
    "flash-attn 3": flash_kernels.Flash3Kernel,
    "flash-attn 3 from the hub": flash_kernels.HubFlash3Kernel,
    "flash-attn 4": flash_kernels.Flash4Kernel,
    "flash": torch_kernels.TorchFlashKernel,
    "cudnn": lambda: torch_kernels.CudnnKernel(shortest=128),
    "efficient": torch_kernels.EfficientKernel,
}


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("call_elements", [2**28, 8 * 9 * 20])
def test_gradients_through_each_gpu_adapter(tmp_path, by_contract, adapter, call_elements):
    model, records = tiny_model(tmp_path / "model", "gemma3"), varied_examples()
    assert_exact(model, one_batch(tmp_path, model, records), records, ADAPTERS[adapter](), call_elements=call_elements)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_gpu_adapter_passes_the_start_up_check(by_contract, adapter, dtype):
    assert check_kernel(ADAPTERS[adapter](), CPU, dtype, 4, 2, 128) is None
    assert (by_contract.cudnn_plans >= {(640, 640, True), (256, 512, False)}) == (adapter == "cudnn")


class CudnnOnAnyLength(torch_kernels.CudnnKernel):
    def __init__(self):
        self.buckets_from = None

    def takes(self, call):
        return call.blocks == 1 and call.window is None


class NoMaximum(torch_kernels.CpuKernel):
    """Takes exp() of the scores as they are."""

    def forward(self, *args):
        out, lse = super().forward(*args)
        return out, lse.exp().log()


class FirstThousandKeys(torch_kernels.CpuKernel):
    def forward(self, q, k, v, *rest):
        return super().forward(q, k[:1000], v[:1000], *rest)


class EvenLengths(torch_kernels.CpuKernel):
    """Leaves out the last query of a long block of an odd length."""

    def backward(self, *args):
        dq, dk, dv = super().backward(*args)
        if len(dq) > 128 and len(dq) % 2:
            dq[-1] = 0
        return dq, dk, dv


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [
        (CudnnOnAnyLength, "dq has a relative error of nan with large attention scores"),
        (NoMaximum, "with large attention scores"),
        (FirstThousandKeys, "with few queries and many keys"),
        (EvenLengths, "of odd length"),
    ],
)
def test_the_start_up_check_finds_faults_that_plain_random_inputs_hide(request, kernel, problem):
    if kernel is CudnnOnAnyLength:
        request.getfixturevalue("by_contract")
    assert problem in check_kernel(kernel(), CPU, torch.float32, 4, 2, 16)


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
    kernel, keys = ADAPTERS[adapter](), 128 if causal else 256
    with FakeTensorMode():
        q, k = (torch.empty(n, heads, 64, dtype=torch.bfloat16, device="cuda") for n, heads in ((128, 4), (keys, 2)))
        starts = torch.empty(blocks + 1, dtype=torch.int32, device="cuda")
        call = KernelCall(slice(0, 128), slice(0, keys), causal, window, blocks, starts, starts, 128, keys)
        out, lse = kernel.forward(q, k, k, call, 0.1)
        grads = kernel.backward(out, q, k, k, out, lse, call, 0.1)
    assert (out.shape, out.device.type, lse.shape, lse.dtype) == (q.shape, "cuda", (128, 4), torch.float32)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


class WrongBackward(torch_kernels.CpuKernel):
    title = "a faulty one"

    def backward(self, *args):
        dq, dk, dv = super().backward(*args)
        return dq, dk * 1.01, dv


class Crashing(torch_kernels.CpuKernel):
    title = "a crashing one"

    def forward(self, *args):
        raise RuntimeError("no kernel image is available")


def test_auto_moves_past_kernels_that_fail_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr(kernel_choice, "candidates", lambda *_: [WrongBackward, Crashing, torch_kernels.CpuKernel])
    verdicts = kernel_choice.survey_kernels(CPU, torch.float32, SHAPES)
    assert type(kernel_choice.choose_fastest_kernel(verdicts)) is torch_kernels.CpuKernel
    warnings = capsys.readouterr().err.splitlines()
    assert "its dk has a relative error of 1.0e-02" in warnings[0] and "no kernel image" in warnings[1]
    with pytest.raises(UserError, match="No attention kernel passed"):
        kernel_choice.choose_fastest_kernel(verdicts[:2])


def test_auto_takes_the_fastest_that_passed():
    slow, fast = torch_kernels.CpuKernel(), torch_kernels.CpuKernel()
    verdicts = [kernel_choice.KernelVerdict("a", None, slow, 2.0), kernel_choice.KernelVerdict("b", None, fast, 1.0)]
    assert kernel_choice.choose_fastest_kernel(verdicts) is fast


class Clock:
    """Simulated time, which only kernels spend."""

    now = 0.0

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize(
    ("segments", "window", "winner"),
    [
        ([Segment(0, 600)], None, "for long blocks"),
        ([Segment(60 * n, 60) for n in range(10)], None, "for short blocks"),
        ([Segment(0, 600)], 50, "for short blocks"),
    ],
)
def test_auto_times_the_shapes_of_the_run(monkeypatch, segments, window, winner):
    clock = Clock()

    def costing(name, each_call, each_pair):
        class Costly(torch_kernels.CpuKernel):
            title = name

            def forward(self, q, k, *rest):
                clock.now += each_call + each_pair * len(q) * len(k)
                return super().forward(q, k, *rest)

        return Costly

    both = [costing("for long blocks", 50_000, 1), costing("for short blocks", 0, 2)]
    monkeypatch.setattr(kernel_choice, "candidates", lambda *_: both)
    monkeypatch.setattr(kernel_choice, "time", clock)
    verdicts = kernel_choice.survey_kernels(CPU, torch.float32, kernel_choice.KernelShapes(2, 1, 8, segments, window))
    assert kernel_choice.choose_fastest_kernel(verdicts).title == winner


def test_of_a_micro_batch_of_millions_a_part_is_timed_that_takes_the_same_code():
    one = kernel_choice.KernelShapes(1, 1, 128, [Segment(0, 500), Segment(500, 2**22), Segment(500 + 2**22, 99, 1)])
    assert one.shortened().segments == [Segment(0, 500), Segment(500, 2**18)]
    packed = kernel_choice.KernelShapes(1, 1, 128, [Segment(n * 2**16, 2**16) for n in range(16)])
    assert packed.shortened().segments == packed.segments[:4]


@pytest.fixture
def card(monkeypatch, by_contract, tmp_path):
    """The titles of the kernels that are tried on a simulated card."""
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "this card")
    monkeypatch.setattr(kernel_choice, "check_kernel", lambda *_: None)
    monkeypatch.setattr(kernel_choice, "_time_forward_and_backward", lambda *_: 1.0)

    def titles(generation, setting="auto", head_dim=128):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
        return [
            one.title
            for one in kernel_choice.survey_kernels(CUDA, torch.bfloat16, replace(SHAPES, head_dim=head_dim), setting)
        ]

    return titles


def test_each_card_is_offered_the_kernels_that_run_on_it(card):
    usual = ["cuDNN", "flash-attn 2", "PyTorch's flash attention"]
    assert card(9) == ["flash-attn 4", "flash-attn 3", *usual]
    assert card(10) == ["flash-attn 4", *usual]
    assert card(8, "flash") == ["flash-attn 3", "flash-attn 2"]
    with pytest.raises(UserError, match="flash4 does not run on this card"):
        card(8, "flash4")


def test_heads_of_512_go_to_the_one_kernel_that_takes_them(card):
    assert card(9, head_dim=512) == ["PyTorch's memory-efficient attention"]
    with pytest.raises(UserError, match="with a head size of 512"):
        card(9, "flash", head_dim=512)


def test_the_hubs_kernel_is_fetched_only_when_it_is_named(card, tmp_path):
    assert card(9, "flash3_hub") == ["flash-attn 3 from the hub"] and "flash-attn 3 from the hub" not in card(9)
    (tmp_path / "kernels--kernels-community--flash-attn3/snapshots/abc").mkdir(parents=True)
    assert "flash-attn 3 from the hub" in card(9)


def test_a_kernel_that_is_not_installed_comes_with_its_own_command(card, monkeypatch):
    monkeypatch.setattr(flash_kernels, "import_module", lambda name: import_module("not_installed"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    with pytest.raises(UserError, match="pip install --pre flash-attn-4"):
        kernel_choice.choose_fastest_kernel(kernel_choice.survey_kernels(CUDA, torch.bfloat16, SHAPES, "flash4"))


def test_a_gpu_kernel_is_refused_on_a_cpu():
    with pytest.raises(UserError, match=r"model\.attention=flash does not run on the CPU"):
        kernel_choice.survey_kernels(CPU, torch.float32, SHAPES, "flash")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_every_installed_kernel_passes_on_this_gpu(dtype, head_dim):
    verdicts = kernel_choice.survey_kernels(CUDA, dtype, replace(SHAPES, head_dim=head_dim))
    assert {verdict.title: verdict.problem for verdict in verdicts if verdict.installed and verdict.problem} == {}


@pytest.mark.gpu
def test_cudnn_equals_flash_attention_at_the_lengths_that_runs_give_it():
    if torch_kernels.CudnnKernel not in kernel_choice.candidates(CUDA, torch.bfloat16, 128):
        pytest.skip("needs an NVIDIA GPU")
    segments, results = [Segment(0, 41_024), Segment(41_024, 33_333, 0)], []
    dout, q, k, v = (torch.randn(segments[-1].stop, n, 128, device=CUDA, dtype=torch.bfloat16) for n in (4, 4, 1, 1))
    for kernel in (torch_kernels.CudnnKernel(), torch_kernels.TorchFlashKernel()):
        calls = plan_calls(kernel, segments, all_token_spans(segments), None, heads=4, longest=2**20, device=CUDA)
        out, lse = attend(kernel, calls, q, k, v, 0.1)
        results.append([out, *attend_backward(kernel, calls, dout, q, k, v, out, lse, 0.1)])
    for found, expected in zip(*results, strict=True):
        assert reference.relative(found.float(), expected.float()) < 2e-2
