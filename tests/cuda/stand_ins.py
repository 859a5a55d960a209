"""What stands in for the weights, the other ranks and the host's memory when a true-size run has no values."""

import contextlib
import json
import math
import mmap
import os
import random
import struct
from collections import Counter
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import transformers
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero import partitioned_param_coordinator
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.autotuner import Autotuner

from tests.cuda.stub import counters
from tests.support.published import CONFIGS
from tests.support.tiny import write_jsonl
from ulysft.distributed.ranks import Ranks
from ulysft.mixers.attention import kernel_choice, torch_kernels
from ulysft.mixers.recurrent import rule_choice
from ulysft.mixers.sparse.kernels import check as sparse_check
from ulysft.model.experts import slices
from ulysft.model.fusion import check as fusion_check
from ulysft.model.hf.state_dict_adapter import as_saved_by_transformers
from ulysft.planning.gpu_specs import GPU_SPECS
from ulysft.runtime import host
from ulysft.topology import Topology
from ulysft.zero import cpu_adam
from ulysft.zero.deferred_update import DeferredUpdate

VOCABULARY = 128_256
_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": VOCABULARY}
# The values of each model's config, where they differ from Transformers' defaults.
MODELS = {
    "llama-8b": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14_336, "num_attention_heads": 32, "num_hidden_layers": 32},
    "llama-70b": _LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28_672, "num_attention_heads": 64, "num_hidden_layers": 80},
    "nemotron-3-nano": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "hidden_size": 2688,
        "num_key_value_heads": 2,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    "qwen4": {"model_type": "qwen4_text"},
}
# A few layers of the models whose experts stay packed, with the layouts of their published files.
_FOUR_LAYERS = {"num_hidden_layers": 4}
_EIGHT_LAYERS = {"num_hidden_layers": 8}
MODELS |= {
    "gpt-oss-120b": CONFIGS["openai/gpt-oss-120b"]
    | _FOUR_LAYERS
    | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    "deepseek-v3": CONFIGS["deepseek-ai/DeepSeek-V3.1"] | _EIGHT_LAYERS,
    "kimi-k2.5": CONFIGS["moonshotai/Kimi-K2.5"]["text_config"] | _EIGHT_LAYERS | {"model_type": "deepseek_v3"},
    "qwen3-30b-a3b": CONFIGS["Qwen/Qwen3-30B-A3B-Instruct-2507"] | _FOUR_LAYERS,
}
_ITEMSIZES = {"BF16": 2, "F32": 4, "I32": 4, "U8": 1, "F8_E4M3": 1}
H100 = GPU_SPECS["h100"].rates(bf16=True)
_LARGE = 2**18  # A host tensor with more elements than this is never read or written.
_MAP_NORESERVE = 0x4000  # Python's mmap module has no name for it before 3.13.


def write_sparse_model(name, folder):
    """Write a checkpoint whose files have the true sizes, but are holes that take no room on the disk."""
    config = transformers.AutoConfig.for_model(**{"max_position_embeddings": 2**24} | MODELS[name])
    config.save_pretrained(folder)
    method = vars(config).pop("quantization_config", {}).get("quant_method")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    state_dict = as_saved_by_transformers(model, model.state_dict())
    weights = [stored for key, weight in state_dict.items() for stored in _as_stored(key, weight.shape, method)]
    files, weights_per_file = {}, max(45, len(weights) // 20)
    for start in range(0, len(weights), weights_per_file):
        file_name, header, size = f"model-{start:05}.safetensors", {"__metadata__": {"format": "pt"}}, 0
        for key, dtype, shape in weights[start : start + weights_per_file]:
            stop = size + _ITEMSIZES[dtype] * math.prod(shape)
            header[key] = {"dtype": dtype, "shape": list(shape), "data_offsets": [size, stop]}
            files[key], size = file_name, stop
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file_name).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + size)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def _as_stored(key, shape, method):
    """Return the key, dtype and shape of each tensor that a checkpoint with this quantization has for a weight."""
    if method == "fp8" and "_proj" in key:
        return [(key, "F8_E4M3", shape), (f"{key}_scale_inv", "F32", [math.ceil(side / 128) for side in shape])]
    if method == "mxfp4" and len(shape) == 3:
        blocks = (shape[0], shape[2], shape[1] // 32)
        return [(f"{key}_blocks", "U8", (*blocks, 16)), (f"{key}_scales", "U8", blocks)]
    if method == "compressed-tensors" and ".experts." in key:
        rows, columns = shape
        packed, scales = (f"{key}_packed", "I32", (rows, columns // 8)), (f"{key}_scale", "BF16", (rows, columns // 32))
        return [packed, scales, (f"{key}_shape", "I32", (2,))]
    return [(key, "BF16", shape)]


def write_document(path, tokens, answer_tokens):
    ids = random.Random(0).choices(range(3, VOCABULARY), k=tokens)
    return write_jsonl(path, [{"input_ids": ids, "labels": [-100] * (tokens - answer_tokens) + ids[-answer_tokens:]}])


def write_rollouts(path, prompt_tokens, rollouts, rollout_tokens):
    """Write one group, in Parquet, since each rollout repeats the prompt."""
    generator = np.random.default_rng(0)
    prompt = generator.integers(3, VOCABULARY, prompt_tokens, np.int32)
    mask = np.repeat(np.array([0, 1], np.int8), [prompt_tokens, rollout_tokens])
    columns = {
        "input_ids": [
            np.append(prompt, generator.integers(3, VOCABULARY, rollout_tokens, np.int32)) for _ in range(rollouts)
        ],
        "completion_mask": [mask] * rollouts,
        "logprobs": [np.full(rollout_tokens, -1.0)] * rollouts,
        "reward": generator.random(rollouts),
    }
    pq.write_table(pa.table(columns), path)
    return path


def with_the_last_slice():
    """Give this process the last slice of each row, where a tree's targets are, though it stays rank 0 otherwise."""
    return patch.object(Topology, "sp_rank", property(lambda topology: topology.sp - 1))


@contextlib.contextmanager
def rank_zero_without_values(host_bytes):
    """Make this process rank 0 of as many as the stub has GPUs, and yield that number.

    The other ranks do not exist, and are taken to agree with this one. Checks that need values are taken to pass,
    and routers are taken to load their experts evenly.
    """
    ranks = torch.cuda.device_count()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks, device_id=torch.device("cuda", 0))
    new_group = dist.new_group

    def new_nccl_group(*args, **options):
        return None if options.get("backend") == "gloo" else new_group(*args, **options)

    def apply_update_without_host_work(*args, apply=DeferredUpdate._run_pending):
        with large_host_tensors_untouched():
            apply(*args)

    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in [
            (dist, "new_group", new_nccl_group),
            (Ranks, "_start_heartbeat", lambda *_, **__: None),
            (Ranks, "gather", lambda self, value: [value] * ranks),
            (partitioned_param_coordinator, "assert_ints_same_as_other_ranks", lambda _: None),
            (host, "available_memory", lambda: host_bytes),
            (kernel_choice, "check_kernel", lambda *_: None),
            (rule_choice, "check_rule", lambda *_: None),
            (sparse_check, "check_sparse_kernel", lambda *_: None),
            (sparse_check, "check_score_kernel", lambda *_: None),
            (slices, "read_row_ends", _row_ends_of_even_loads),
            (fusion_check, "_passes", lambda *_: True),
            (DeferredUpdate, "_run_pending", apply_update_without_host_work),
            (cpu_adam, "build_cpu_adam", lambda: None),
            (DeepSpeedCPUAdam, "__init__", _start_adam_without_kernel),
            (DeepSpeedCPUAdam, "step", _update_without_values),
        ]:
            stack.enter_context(patch.object(owner, name, stand_in))
        stack.enter_context(without_autotuning())
        yield ranks


def _row_ends_of_even_loads(ends, row_count, read=slices.read_row_ends):
    real_ends = read(ends, row_count)  # On the stub this gives no values, but the host's wait is counted.
    return [row_count * (expert + 1) // len(ends) for expert in range(len(ends))] if ends.is_cuda else real_ends


def without_autotuning():
    """Have Triton take each kernel's first configuration. It could not time them here, and would compile them all."""
    return patch.multiple(
        Autotuner, prune_configs=lambda tuner, _: tuner.configs[:1], _bench=lambda *_, **__: [1.0] * 3
    )


def _start_adam_without_kernel(adam, groups, adamw_mode, **options):
    torch.optim.Optimizer.__init__(adam, groups, options | {"amsgrad": False})
    adam.fp32_optimizer_states, adam.adam_w_mode = True, adamw_mode
    adam.grad_scale_supported = lambda: True


def _update_without_values(adam, *_, **__):
    """Allocate Adam's moments, and take as long on the simulated clock as the plan assumes."""
    for parameter in (parameter for group in adam.param_groups for parameter in group["params"]):
        counters.add_host_seconds(parameter.numel() * torch.cuda.device_count() / H100.host_adam)
        for moment in {"exp_avg", "exp_avg_sq"} - adam.state[parameter].keys():
            adam.state[parameter][moment] = torch.empty_like(parameter)


class large_host_tensors_untouched(TorchDispatchMode):
    """Inside this context, large host tensors are allocated but never written, so that they take no memory."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation._opname
        to_host = torch.device(kwargs.get("device") or "cpu").type == "cpu"
        pinned = kwargs.get("pin_memory") or name == "_pin_memory"
        if name in ("zeros", "empty") and to_host and math.prod(args[0]) > _LARGE:
            return _untouched(args[0], kwargs.get("dtype") or torch.float32, pinned)
        tensor = args[0] if args else None
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu and tensor.numel() > _LARGE:
            if name in ("zero_", "fill_", "mul_") or (name == "copy_" and args[1].is_cpu):
                return tensor
            if name in ("_pin_memory", "clone", "zeros_like", "empty_like", "_to_copy") and to_host:
                return _untouched(tensor.shape, kwargs.get("dtype") or tensor.dtype, pinned)
        return operation(*args, **kwargs)


def _untouched(shape, dtype, pinned):
    if pinned:
        return torch.empty(shape, dtype=dtype, pin_memory=True)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))


@contextlib.contextmanager
def timed_attention():
    """Put attention's time on the simulated clock, and yield a counter of the attended pairs by kernel.

    The stub sees that an attention kernel is launched, but not on how many tokens.
    """
    pairs_by_kernel, plain = Counter(), torch_kernels.CudnnKernel

    def timed(method, matrix_products):
        def call_kernel(kernel, *args):
            (queries, heads, head_size), keys, call = args[0].shape, len(args[2]), args[-2]
            # The blocks of one call are taken to be of equal size.
            pairs = heads * queries * keys / call.blocks / (2 if call.causal else 1)
            pairs_by_kernel["cuDNN" if kernel.takes(call) else "flash attention"] += pairs
            counters.add_compute_seconds(2 * matrix_products * pairs * head_size / H100.attention)
            return method(kernel, *args)

        return call_kernel

    with patch.multiple(plain, forward=timed(plain.forward, 2), backward=timed(plain.backward, 5)):
        yield pairs_by_kernel
