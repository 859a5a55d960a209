"""Programs that run or compile the Triton kernels of indexed attention: python -m tests.cuda.sparse_probes NAME.

Each prints JSON.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from ulysft.mixers.sparse.kernels import check, choice
from ulysft.mixers.sparse.kernels.base import ScoreSizes, SparseSizes
from ulysft.mixers.sparse.kernels.triton_kernels import TritonScoreKernel, TritonSparseKernel
from ulysft.planning.trace import MemoryMeter

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
ATTENTION = {
    "Qwen4": SparseSizes(16, 2, 256, 256, 1, 2052, False),
    "MiniMax-M3": SparseSizes(64, 4, 128, 128, 4, 2048, False),
    "DeepSeek-V3.2": SparseSizes(128, 1, 576, 512, 1, 2048, True),
    "GLM-5": SparseSizes(64, 1, 576, 512, 1, 2048, True),
    "GLM-5-Next and DeepSeek-V4-Flash": SparseSizes(64, 1, 512, 512, 1, 2048, True),
    "DeepSeek-V4-Pro": SparseSizes(128, 1, 512, 512, 1, 1152, True),
}
INDEXERS = {
    "Qwen4's indexer": ScoreSizes(16, 256, None),
    "DeepSeek's indexer": ScoreSizes(64, 128, None),
    "MiniMax-M3's indexer": ScoreSizes(4, 128, 128),
}
# Between them, these take each set of tiles and each branch of the programs, with sides that need padding.
INTERPRETED_ATTENTION = (
    SparseSizes(6, 2, 12, 20, 2, 0, False),
    SparseSizes(2, 2, 136, 136, 1, 0, True),
    SparseSizes(33, 1, 576, 512, 1, 0, True),
)
INTERPRETED_INDEXERS = (ScoreSizes(3, 12, None), ScoreSizes(2, 256, None), ScoreSizes(1, 8, 5), ScoreSizes(1, 200, 100))


def interpreted():
    return {"problems": _check_problems(), "far_key_errors": _far_key_errors()}


def _check_problems():
    """Run the start-up checks in Triton's interpreter. They run in fp16, because it cannot multiply bf16 matrices."""
    problems = {}
    for sizes in INTERPRETED_ATTENTION:
        problems[str(sizes)] = check.check_sparse_kernel(TritonSparseKernel(), CPU, torch.float16, sizes)
    for sizes in INTERPRETED_INDEXERS:
        problems[str(sizes)] = check.check_score_kernel(TritonScoreKernel(), CPU, torch.float16, sizes)
    return problems


def _far_key_errors():
    """Return how far the results on keys beyond element 2^31 are from those on the same keys in a small tensor."""
    torch.manual_seed(0)
    kernel, dim, far = TritonSparseKernel(), 16, 2**31 // 16
    q, dout, keys = torch.randn(3, 4, 1, dim, dtype=torch.float16)
    results = []
    for first in (0, far):
        # Only the last keys are ever touched, so the others take no memory.
        k, dk = torch.empty(first + 4, 1, dim, dtype=torch.float16), torch.empty(first + 4, 1, dim)
        k[first:], dk[first:] = keys, 0
        indexes = torch.arange(first, first + 4, dtype=torch.int32).expand(4, 1, 4)
        out, lse = kernel.forward(q, k, k, indexes, 0.25)
        results.append([out, kernel.backward(dout, q, k, k, indexes, out, lse, 0.25, dk, dk), dk[first:]])
    return [float((near - far).norm() / near.norm()) for near, far in zip(*results, strict=True)]


def _attention_passes(kernel, sizes, queries, keys, list_length, device):
    """Allocate the inputs of a forward and a backward pass, and return a function that runs them."""
    with torch.device(device):
        # The chunk starts at the second query, as later chunks do, so small tensors are not aligned.
        q = torch.empty(queries + 1, sizes.heads, sizes.key_dim, dtype=torch.bfloat16)[1:]
        indexes = torch.empty(queries + 1, sizes.lists, list_length, dtype=torch.int32)[1:]
        k, v = (q.new_empty(keys, sizes.kv_heads, dim) for dim in (sizes.key_dim, sizes.value_dim))
        dk, dv = torch.empty(k.shape), torch.empty(v.shape)
    if sizes.values_in_keys:
        v, dv = k[..., : sizes.value_dim], dk[..., : sizes.value_dim]

    def run():
        out, lse = kernel.forward(q, k, v, indexes, 0.1)
        kernel.backward(out, q, k, v, indexes, out, lse, 0.1, dk, dv)

    return run


def _scoring_pass(kernel, sizes, queries, columns, device):
    """Allocate the inputs of an indexer's kernel, and return a function that runs it."""
    q = torch.empty(queries + 1, sizes.heads, sizes.dim, dtype=torch.bfloat16, device=device)[1:]
    weights = torch.empty(queries + 1, sizes.heads, device=device)[1:]
    keys = q.new_empty(columns, sizes.block_size or 1, sizes.dim)
    return lambda: kernel.block_scores(q, keys) if sizes.block_size else kernel.relu_scores(q, weights, keys[:, 0])


def at_true_size():
    """Launch each model's kernels on the stub, and describe what was compiled, launched and allocated."""
    compile_kernel, results = triton.compiler.compile, {}

    def compile_for_ampere_too(source, target, options):
        tuning = {name: options[name] for name in ("num_warps", "num_stages")}
        for_ampere = compile_kernel(source, target=GPUTarget("cuda", 80, 32), options=tuning)
        kernel = compile_kernel(source, target=target, options=options)
        compiled.append({"sm_80": _resources_of(for_ampere), f"sm_{target.arch}": _resources_of(kernel)})
        return kernel

    with patch.object(triton.compiler, "compile", compile_for_ampere_too):
        for model, sizes in (ATTENTION | INDEXERS).items():
            compiled = []
            results[model] = _launch_on_three_chunks(sizes) | {"compiled": compiled}
    return results


def _launch_on_three_chunks(sizes):
    from tests.cuda.stub import counters  # It loads only on the stub.

    if isinstance(sizes, SparseSizes):
        make_pass, kernel, traced_kernel = _attention_passes, TritonSparseKernel(), choice.traced_sparse_kernel(True)
        chunks = [(2048, 2**18, sizes.keys_per_query), (1, 1, 1), (77, 9001, 8001)]
    else:
        make_pass, kernel, traced_kernel = _scoring_pass, TritonScoreKernel(), choice.traced_score_kernel(True)
        chunks = [(2048, 2**13), (1, 1), (77, 9001)]

    usual_pass, *odd_passes = (make_pass(kernel, sizes, *chunk, CUDA) for chunk in chunks)
    counters.take_counts()
    torch.cuda.reset_peak_memory_stats()
    usual_pass()
    allocated = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    for odd_pass in odd_passes:
        odd_pass()
    launches = [count for name, count in counters.take_counts().items() if name.startswith("kernel indexe")]

    traced_pass = make_pass(traced_kernel, sizes, *chunks[0], "meta")
    with MemoryMeter() as meter:
        traced_pass()
    return {"launches": launches, "bytes": allocated, "traced_bytes": meter.peak}


def _resources_of(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"shared_bytes": kernel.metadata.shared, "registers": int(registers), "spilled_bytes": int(stack)}


def doctor_reports():
    """Return what the doctor says of Qwen4's kernels on the GPU, and the titles of those that a run chooses."""
    attention, indexer = ATTENTION["Qwen4"], INDEXERS["Qwen4's indexer"]
    reports = [
        *choice.report_on_sparse_kernels(CUDA, torch.bfloat16, attention),
        *choice.report_on_score_kernels(CUDA, torch.bfloat16, indexer),
    ]
    chosen = [
        choice.choose_sparse_kernel(CUDA, torch.bfloat16, attention),
        choice.choose_score_kernel(CUDA, torch.bfloat16, indexer),
    ]
    return {"reports": [report[:2] for report in reports], "chosen": [kernel.title for kernel in chosen]}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
