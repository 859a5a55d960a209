"""Launch flash-linear-attention's kernels on the stub without values, and print each rule's peak memory as JSON."""

import gc
import json
from dataclasses import replace

import torch

from tests.cuda.stand_ins import without_autotuning
from tests.mixers.scans import DELTA_NET, KDA, MAMBA2
from ulysft.mixers.recurrent.fla_rule import FlaRule
from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.traced_scan import TracedRule

TOKENS = 32_768
# What a rank has in one round of Qwen3.5, Kimi Linear and Nemotron 3 Nano.
SHAPES = (
    replace(DELTA_NET, heads=2, key_heads=1, key_dim=128, value_dim=128),
    replace(KDA, heads=2, key_heads=2, key_dim=128, value_dim=128),
    replace(MAMBA2, heads=4, key_heads=1, key_dim=128, value_dim=64),
)


def peak_bytes(rule, shape):
    """Return the peak of a forward and a backward pass, in which q, k and v are temporary as they are in a scan."""

    def new(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype, device="cuda", requires_grad=True)

    q, k = (new(TOKENS, shape.key_heads, shape.key_dim) for _ in range(2))
    v = new(TOKENS, shape.heads, shape.value_dim)
    g = new(TOKENS, shape.heads, shape.kind.decay_dim(shape.key_dim), dtype=torch.float32)
    beta = new(TOKENS, shape.heads, 1) if shape.kind.has_beta else None
    states = new(1, shape.heads, shape.key_dim, shape.value_dim, dtype=torch.float32)
    gc.collect()  # Compiling a kernel leaves its arguments in reference cycles.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    results = rule(q.clone(), k.clone(), v.clone(), g, beta, states, Sequences.of([TOKENS], rule.chunk, v.device))
    torch.autograd.grad(results, [tensor for tensor in (q, k, v, g, beta, states) if tensor is not None], (v, states))
    return torch.cuda.max_memory_allocated() - before


if __name__ == "__main__":
    # Autograd's own thread may free a pass's tensors after `grad` has returned, which would lower the next pass's peak.
    with without_autotuning(), torch.autograd.set_multithreading_enabled(False):
        rules = {"real": FlaRule(), "traced": TracedRule(gpu=True)}
        peaks = {shape.kind.title: {name: peak_bytes(rule, shape) for name, rule in rules.items()} for shape in SHAPES}
    print(json.dumps(peaks))
