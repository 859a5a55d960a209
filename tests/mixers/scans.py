"""A scan's inputs, and what Transformers' own functions make of them on each example alone."""

import inspect
from typing import NamedTuple

import torch
import torch.nn.functional as F
from transformers.models.kimi_linear import modeling_kimi_linear
from transformers.models.mamba2 import modeling_mamba2
from transformers.models.qwen3_5 import modeling_qwen3_5

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup, read_buffers, write_buffers
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.recurrent.scan import ScanPlan
from ulysft.mixers.recurrent.shape import GatedDeltaNet, KimiDeltaAttention, Mamba2, ScanShape, ShortConvolution

DELTA_NET = ScanShape(6, GatedDeltaNet(), key_heads=3, key_dim=8, value_dim=4, conv_size=4, conv_has_silu=True)
KDA = ScanShape(3, KimiDeltaAttention(), key_heads=3, key_dim=8, value_dim=4, conv_size=4, conv_has_silu=True)
MAMBA2 = ScanShape(8, Mamba2((0.2, 1.5)), key_heads=2, key_dim=8, value_dim=4, conv_size=4, conv_has_silu=True)
CONVOLUTION = ScanShape(3, ShortConvolution(), key_heads=3, key_dim=0, value_dim=4, conv_size=3, conv_has_silu=False)
WITH_RULES = (DELTA_NET, KDA, MAMBA2)
SHAPES = (*WITH_RULES, CONVOLUTION)
ALONE = SequenceParallelGroup()


def end_to_end(*lengths_and_trunks):
    segments = []
    for length, trunk in lengths_and_trunks:
        segments.append(Segment(segments[-1].stop if segments else 0, length, trunk))
    return segments


# An example, a long trunk with a tree on it whose inner segments are shorter than the convolution, and a lone token.
FOREST = end_to_end((37, None), (600, None), (70, 1), (1, 1), (1, 3), (21, 4), (130, 4), (9, 3), (1, None))


class Problem(NamedTuple):
    segments: list
    inputs: list
    weights: list
    dout: torch.Tensor
    shape: ScanShape


def title(shape):
    return f"{shape.kind.title}, {shape.heads} x {shape.key_dim} x {shape.value_dim}"


def made_up(segments, tokens, shape=DELTA_NET, dtype=torch.float32, seed=0):
    """Decays are slow, so that a lost state shows many tokens later."""
    random = torch.Generator().manual_seed(seed)

    def randn(*size, dtype=dtype):
        return torch.randn(size, generator=random).to(dtype)

    inputs = [randn(tokens, shape.heads_of(layout), layout.dim, dtype=layout.dtype or dtype) for layout in shape.inputs]
    channels = sum(shape.conv_channels)
    weights = [randn(channels, shape.conv_size) / 2, randn(channels) / 2]
    if shape.kind.has_beta:
        inputs[3:] = -0.05 * F.softplus(inputs[3]), inputs[4].sigmoid()
    if isinstance(shape.kind, Mamba2):
        weights += [-0.05 * randn(shape.heads, dtype=torch.float32).exp(), randn(shape.heads), randn(shape.heads)]
    return Problem(segments, inputs, weights, randn(tokens, shape.heads, shape.value_dim), shape)


def scanned(problem, rule, piece, peers=ALONE, groups=1):
    """Return the output and the gradients of the inputs at this rank's tokens and of the weights, and what was kept."""
    segments, inputs, weights, dout, shape = problem
    width, turns = len(dout) // peers.size, assign_head_groups(shape.heads, shape.key_heads, peers.size, groups)
    scan = ScanPlan.for_segments(rule, segments, peers, turns, width, shape, piece, dout.device)
    whole = slice(0, width)

    def filled(buffers, values):
        write_buffers(buffers, whole, values[peers.rank * width :][:width])
        return buffers

    def fresh():
        return [filled(*pair) for pair in zip(scan.input_buffers(dout), inputs, strict=True)]

    outs, kept = scan.forward(fresh(), weights, 1.0)
    out, douts = read_buffers(outs, whole), filled(scan.output_buffers(dout), dout)
    dinputs, dweights = scan.backward(douts, fresh(), outs, list(kept), weights, 1.0, lambda: None)
    return [out, *(read_buffers(one, whole) for one in dinputs), *dweights], kept


def _one_example_by_transformers(shape, inputs, weights):
    """The functions are unwrapped, since their decorators would hand the call to any GPU kernels that are installed."""
    count = len(shape.conv_channels)
    channels_first = torch.cat([tensor.flatten(1) for tensor in inputs[:count]], 1).T[None]
    activation = "silu" if shape.conv_has_silu else None
    convolved = inspect.unwrap(modeling_mamba2.causal_conv1d_fn)(channels_first, *weights[:2], activation)[0].T
    parts = [
        part.view_as(tensor) for part, tensor in zip(convolved.split(shape.conv_channels, 1), inputs, strict=False)
    ]
    inputs = [tensor[None] for tensor in (*parts, *inputs[count:])]
    if isinstance(shape.kind, ShortConvolution):
        return inputs[0][0]
    if isinstance(shape.kind, Mamba2):
        (x, b, c, dt, gate), (a, dt_bias, d) = inputs, weights[2:]
        options = {"D": d, "dt_bias": dt_bias, "dt_softplus": True, "dt_limit": shape.kind.time_step_limit}
        out = inspect.unwrap(modeling_mamba2.mamba2_chunk_scan)(x, dt[..., 0], a, b, c, 32, **options)
        return (out * F.silu(gate.float()))[0].to(x.dtype)
    q, k, v, g, beta = inputs
    q, k = (tensor.repeat_interleave(shape.heads // shape.key_heads, dim=2) for tensor in (q, k))
    is_kda = isinstance(shape.kind, KimiDeltaAttention)
    rule = modeling_kimi_linear.chunk_kimi_delta_attention if is_kda else modeling_qwen3_5.torch_chunk_gated_delta_rule
    return inspect.unwrap(rule)(q, k, v, g.squeeze(-1), beta[..., 0], 16, use_qk_l2norm_in_kernel=True)[0][0]


def by_transformers(problem):
    """Run each segment after its ancestors, and return what `scanned` does."""
    segments, inputs, weights, dout, shape = problem
    inputs, weights = ([tensor.detach().requires_grad_() for tensor in tensors] for tensors in (inputs, weights))
    out, paths = torch.zeros_like(dout), []
    for segment in segments:
        paths.append([*([] if segment.trunk is None else paths[segment.trunk]), *range(segment.start, segment.stop)])
        whole = _one_example_by_transformers(shape, [tensor[paths[-1]] for tensor in inputs], weights)
        out[segment.start : segment.stop] = whole[-segment.length :]
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *weights], dout)]


def errors(found, expected):
    """Return the relative error of each result, by its index."""
    return {
        index: float((ours.cpu().double() - right.double()).norm() / right.double().norm().clamp(min=1e-3))
        for index, (ours, right) in enumerate(zip(found, expected, strict=True))
    }


def assert_exact(found, expected):
    assert not {name: error for name, error in errors(found, expected).items() if not error <= 1e-4}
