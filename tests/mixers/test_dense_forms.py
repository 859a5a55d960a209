"""Soft-capped scores, attention within chunks and temperature tuning, each against its definition."""

from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.mixers.layouts import SEEDED, layouts
from tests.support.alone import assert_exact, one_batch
from tests.support.tiny import tiny_config, tiny_model, varied_examples
from ulysft.batch import Segment, position_offsets
from ulysft.errors import UserError
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention import flash_kernels, kernel_choice, mixer, tiled_kernel
from ulysft.mixers.attention.blocks import all_token_spans, plan_blocks, target_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import attend, attend_backward
from ulysft.mixers.attention.chunks import cut_into_chunks
from ulysft.mixers.attention.kernel_check import attention_mask, check_kernel, masked_attention
from ulysft.mixers.attention.meta_kernels import MetaKernel
from ulysft.mixers.attention.tiled_kernel import TiledKernel
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity_check import check_parity
from ulysft.model.skeleton import skeleton
from ulysft.model.tracing import model_spec
from ulysft.pretrained.model_config import Pretrained

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
CAPPED = kernel_choice.KernelShapes(4, 2, 64, [Segment(0, 64)], softcap=50.0)
FLASH_KERNELS = [
    flash_kernels.Flash2Kernel,
    flash_kernels.Flash3Kernel,
    flash_kernels.HubFlash3Kernel,
    flash_kernels.Flash4Kernel,
]


@SEEDED
@given(layouts(), st.integers(1, 15), st.integers(1, 40), st.booleans())
def test_blocks_cover_each_pair_within_a_chunk_once(layout, chunk, longest, all_tokens):
    segments, _, targets = layout
    chunks = cut_into_chunks(segments, chunk)
    spans = all_token_spans(chunks) if all_tokens else target_spans(chunks, targets, bridge=2)
    queries = [token for span in spans for token in span.tokens]
    covered = torch.zeros(len(queries), segments[-1].stop, dtype=torch.int)
    for block in plan_blocks(chunks, spans, None, longest=longest, native_window=False):
        seen = torch.ones(len(block.queries), len(block.keys), dtype=torch.int)
        rows, keys = (slice(side.start, side.stop) for side in (block.queries, block.keys))
        covered[rows, keys] += seen.tril() if block.mask == "causal" else seen

    offsets = position_offsets(segments)
    positions = torch.cat([torch.arange(part.start, part.stop) + offsets[index] for index, part in enumerate(segments)])
    in_same_chunk = positions[queries, None] // chunk == positions // chunk
    assert torch.equal(covered.bool(), attention_mask(segments, None, queries) & in_same_chunk) and covered.max() == 1


def test_the_flops_of_chunks_are_those_of_their_triangles():
    def flops(chunk, tokens):
        shape = AttentionShape(4, 2, 8, 8, None, chunk=chunk)
        attention = mixer.AttentionMixer(shape, None, SequenceParallelGroup(), MemoryConfig(1, 1), CPU)
        return attention.flops(tokens, tokens * (tokens + 1) // 2)

    assert flops(64, 640) == 10 * flops(None, 64) and flops(64, 50) == flops(None, 50)


def test_the_plan_traces_only_two_of_many_equal_chunks():
    chunks = cut_into_chunks([Segment(0, 100 * 8192 + 5000)], 8192)
    calls = plan_calls(MetaKernel(gpu=True), chunks, all_token_spans(chunks), None, heads=4, longest=2**20, device=CPU)
    assert [call.max_seqlen_q for call in calls] == [8192, 8192, 5000]


class SmallTiles(TiledKernel):
    def _tile_side(self, q):
        return 5


@settings(SEEDED, max_examples=25)
@given(layouts(longest=20), st.none() | st.integers(1, 15))
def test_the_tiled_kernel_equals_capped_attention(layout, window):
    segments, spans, rows = layout
    torch.manual_seed(0)
    dout, q = torch.randn(2, len(rows), 6, 8, dtype=torch.float64)
    k, v = torch.randn(2, segments[-1].stop, 2, 8, dtype=torch.float64)
    calls = plan_calls(SmallTiles(), segments, spans, window, heads=6, longest=99, device=CPU, softcap=1.5)
    out, lse = attend(SmallTiles(), calls, q, k, v, 0.4)
    found = [out, *attend_backward(SmallTiles(), calls, dout, q, k, v, out, lse, 0.4)]
    mask = attention_mask(segments, window, rows)
    torch.testing.assert_close(found, masked_attention(dout, q, k, v, mask, 0.4, softcap=1.5))


class AllocatedShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.shapes.add((result.shape, result.dtype))
        return result


def test_the_tiled_kernel_holds_one_tile_and_its_meta_form_allocates_the_same():
    def tensors_made_by(kernel, device):
        q, k = torch.ones(2, 1024, 4, 8, device=device)
        segments = [Segment(0, 1024)]
        spans = all_token_spans(segments)
        (call,) = plan_calls(kernel, segments, spans, None, heads=4, longest=1024, device=device, softcap=2.0)
        with AllocatedShapes() as allocated:
            kernel.backward(q, q, k, k, *kernel.forward(q, k, k, call, 0.1), call, 0.1)
        return allocated.shapes

    real = tensors_made_by(TiledKernel(), CPU)
    assert max(shape.numel() for shape, _ in real) == tiled_kernel.CPU_TILE_ELEMENTS
    assert tensors_made_by(MetaKernel(gpu=False).for_capped_scores(), torch.device("meta")) == real


@pytest.mark.parametrize("kernel_class", FLASH_KERNELS)
def test_capped_gradients_through_each_flash_adapter(tmp_path, by_contract, kernel_class):
    model, records = tiny_model(tmp_path / "model", "gemma2"), varied_examples()
    assert_exact(model, one_batch(tmp_path, model, records), records, kernel_class(), tile=64)


class IgnoringTheCap(TiledKernel):
    def forward(self, q, k, v, call, scale):
        return super().forward(q, k, v, replace(call, softcap=None), scale)


def test_the_start_up_check_covers_the_cap():
    assert check_kernel(TiledKernel(), CPU, torch.bfloat16, 4, 2, 16, capped=True) is None
    assert "its output has" in check_kernel(IgnoringTheCap(), CPU, torch.bfloat16, 4, 2, 16, capped=True)


def test_a_gpu_is_offered_only_kernels_that_cap_the_scores(monkeypatch, by_contract, tmp_path, capsys):
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "this GPU")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(kernel_choice, "check_kernel", lambda *_: None)
    monkeypatch.setattr(kernel_choice, "_time_forward_and_backward", lambda *_: 1.0)
    verdicts = kernel_choice.survey_kernels(CUDA, torch.bfloat16, CAPPED)
    assert [verdict.title for verdict in verdicts] == ["flash-attn 4", "flash-attn 3", "flash-attn 2"]
    with pytest.raises(UserError, match=r"cudnn does not run on this GPU .* soft-capped attention scores"):
        kernel_choice.survey_kernels(CUDA, torch.bfloat16, CAPPED, "cudnn")

    monkeypatch.setattr(flash_kernels, "import_module", lambda name: __import__("not_installed"))
    chosen = kernel_choice.choose_fastest_kernel(kernel_choice.survey_kernels(CUDA, torch.bfloat16, CAPPED))
    assert type(chosen) is TiledKernel and "Without flash-attn" in capsys.readouterr().err


def test_the_doctor_names_the_kernel_that_a_capped_model_runs():
    shape = model_spec.trace_model(tiny_config("gemma2")).mixer_shapes[0]
    (report,) = mixer.AttentionMixer.report_on_kernels(shape, CPU, torch.float32, [Segment(0, 64)], "auto")
    assert report.level == "ok" and report.text.startswith(TiledKernel.title) and "soft-capped scores" in report.text


def test_transformers_applies_the_cap_even_if_the_config_asks_for_sdpa():
    config = tiny_config("gemma2", attn_implementation="sdpa")
    assert skeleton(config, torch.float32).config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("model_type", "lost"), [("gemma2", "softcap"), ("llama4_text", "chunk"), ("llama4_text", "temperature")]
)
def test_the_parity_check_would_notice_a_form_that_is_lost(monkeypatch, model_type, lost):
    """These configs have the real cap of 50, and chunks and temperature steps of 8,192 tokens."""
    config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4, head_dim=8)
    read_shape = mixer.AttentionMixer.read_shape
    check_parity(Pretrained("org/model", config))
    monkeypatch.setattr(model_spec, "_traced_models", {})
    monkeypatch.setattr(mixer.AttentionMixer, "read_shape", lambda *args: replace(read_shape(*args), **{lost: None}))
    with pytest.raises(UserError, match=r"on a small copy of the model, .* differ from"):
        check_parity(Pretrained("org/model", config))
