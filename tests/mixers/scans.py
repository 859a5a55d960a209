"""A scan's inputs, and what Transformers' own layer makes of them on each example alone."""

from typing import NamedTuple

import torch
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup, read_buffers, write_buffers
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.recurrent.scan import ScanPlan, ScanShape

SHAPE = ScanShape(heads=3, key_dim=8, value_heads=6, value_dim=4)
NAMES = ("output", "dq", "dk", "dv", "dba", "dconv", "dA_log", "ddt_bias")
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


def made_up(segments, tokens, shape=SHAPE, taps=4, dtype=torch.float32, seed=0):
    """Decays are slow, so that a lost state shows many tokens later."""
    random = torch.Generator().manual_seed(seed)
    dims = (*shape.input_dims, shape.input_dims[2])
    *inputs, dout = (torch.randn(tokens, shape.heads, dim, generator=random).to(dtype) for dim in dims)
    convolution = torch.randn(shape.heads * sum(dims[:3]), 1, taps, generator=random) / 2
    a_log, dt_bias = torch.randn(2, shape.value_heads, generator=random)
    return Problem(segments, inputs, [one.to(dtype) for one in (convolution, a_log - 3, dt_bias)], dout, shape)


def scanned(problem, rule, piece, peers=ALONE, groups=1):
    """The results that `NAMES` lists, at this rank's tokens, and what was kept."""
    segments, inputs, weights, dout, shape = problem
    width, turns = len(dout) // peers.size, assign_head_groups(shape.heads, shape.heads, peers.size, groups)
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


class _Given(torch.nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = values

    def forward(self, tokens):
        return self.values[tokens[..., 0]]


class _First(torch.nn.Module):
    def forward(self, values, *others):
        return values


def by_transformers(problem):
    """The layer runs on each segment after its ancestors, with lookups for projections and nothing after the scan."""
    segments, inputs, weights, dout, shape = problem
    config = Qwen3_5TextConfig(
        hidden_size=1,
        linear_num_key_heads=shape.heads,
        linear_key_head_dim=shape.key_dim,
        linear_num_value_heads=shape.value_heads,
        linear_value_head_dim=shape.value_dim,
        linear_conv_kernel_dim=weights[0].shape[-1],
    )
    layer = Qwen3_5GatedDeltaNet(config, 0)
    layer.conv1d.weight, layer.A_log, layer.dt_bias = weights = [torch.nn.Parameter(one) for one in weights]
    q, k, v, ba = inputs = [one.detach().requires_grad_() for one in inputs]
    layer.in_proj_qkv, layer.in_proj_z = _Given(torch.cat([one.flatten(1) for one in (q, k, v)], 1)), _Given(v)
    layer.in_proj_b, layer.in_proj_a = (_Given(half.flatten(1)) for half in ba.chunk(2, -1))
    layer.norm = layer.out_proj = _First()
    out, paths = torch.zeros_like(dout), []
    for segment in segments:
        paths.append([*([] if segment.trunk is None else paths[segment.trunk]), *range(segment.start, segment.stop)])
        whole = layer(torch.tensor(paths[-1])[None, :, None])[0]
        out[segment.start : segment.stop] = whole[-segment.length :].unflatten(1, (shape.heads, -1))
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *weights], dout)]


def errors(found, expected):
    return {
        name: float((ours.cpu().double() - right.double()).norm() / right.double().norm().clamp(min=1e-3))
        for name, ours, right in zip(NAMES, found, expected, strict=True)
    }


def assert_exact(found, expected):
    assert not {name: error for name, error in errors(found, expected).items() if not error <= 1e-4}
