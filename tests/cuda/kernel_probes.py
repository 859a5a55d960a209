"""Programs that look at what reaches the stub's driver: python -m tests.cuda.kernel_probes NAME. Each prints JSON."""

import json
import sys
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.cuda.stub import counters
from tests.support.tiny import tiny_config
from ulysft.model.fusion import operations
from ulysft.model.fusion.compiled import Compiled
from ulysft.model.gradients import add_product

ROWS, HIDDEN, MLP, VOCABULARY = 509, 4096, 14_336, 128_256  # The widths are Llama-3.1-8B's.


def new(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, device="cuda", dtype=dtype)


def fused_kernels():
    """Compile each fused operation through Inductor, and its Triton kernels again for AMD's MI300."""
    x, gate, inverse = new(ROWS, HIDDEN), new(ROWS, MLP), new(ROWS, 1, dtype=torch.float32)
    arguments = {
        "_norm": (x, new(HIDDEN), 1e-5, 0),
        "_norm_backward": (x.clone(), x, new(HIDDEN), inverse, 0),
        "_norm_weight_backward": (x.clone(), x, inverse),
        "_gate": (gate.clone(), gate, False),
        "_gate_backward": (gate.clone(), gate.clone(), gate, False),
        "_rotate": (new(ROWS, 32, 128), new(ROWS, 128), new(ROWS, 128)),
        "loss_tile": (new(ROWS, VOCABULARY), new(ROWS, 1, dtype=torch.int64), inverse, 1.0, 30.0),
    }
    compile_kernel, results, compiled = triton.compile, {}, {}

    def compile_and_record(source, *args, **kwargs):
        kernel = compile_kernel(source, *args, **kwargs)
        compiled.setdefault(source.name, (source, kernel))
        return kernel

    # Inductor's cache would return finished kernels, and Triton would then not be asked.
    with patch.object(triton, "compile", compile_and_record), torch._inductor.config.patch(fx_graph_cache=False):
        for name, function in list(vars(operations).items()):
            if isinstance(function, Compiled):
                compiled.clear()
                function(*arguments[name])
                sizes = [_binary_sizes(source, kernel, compile_kernel) for source, kernel in compiled.values()]
                results[name] = {"failure": function.failure, "binary_sizes": sizes}
    return results


def _binary_sizes(source, kernel, compile_kernel):
    # AMD's wavefronts have 64 threads, and a block has at most 1,024.
    options = {"num_warps": min(16, kernel.metadata.num_warps)}
    for_amd = compile_kernel(source, target=GPUTarget("hip", "gfx942", 64), options=options)
    return {f"sm_{kernel.metadata.target.arch}": len(kernel.asm["cubin"]), "gfx942": len(for_amd.asm["hsaco"])}


def plans_while_decoding():
    """Count cuDNN's plans for eight new tokens, in plain Transformers and in our generator."""
    from transformers import AutoModelForCausalLM

    from ulysft.model.hf.generating import TokenGenerator

    config = tiny_config(head_dim=64, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    generator, plans = TokenGenerator(model, []), {}
    ours, plain = (torch.ones(1, length, dtype=torch.int64, device="cuda") for length in (300, 400))
    counters.take_counts()
    generator.write(ours, torch.ones_like(ours), None, 8)
    plans["ulysft"] = counters.take_counts()["cuDNN plans"]
    model.generate(plain, attention_mask=torch.ones_like(plain), max_new_tokens=8)
    return plans | {"plain": counters.take_counts()["cuDNN plans"]}


def gradient_sum_kernels():
    """Return the kernels that add a product of bf16 matrices to a float32 sum."""
    left, right, total = new(MLP, ROWS), new(ROWS, HIDDEN), new(MLP, HIDDEN, dtype=torch.float32)
    counters.take_counts()
    add_product(total, left, right, torch.float32)
    return {name: count for name, count in counters.take_counts().items() if name.startswith("kernel ")}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
