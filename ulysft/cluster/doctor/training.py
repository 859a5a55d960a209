"""Trains a tiny random Llama through the real engine, and compares each gradient with Transformers'."""

import json
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from ulysft.batch import IGNORE
from ulysft.cluster.doctor.findings import Finding
from ulysft.config import Config, load_config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import Failure, describe_error
from ulysft.export.tokenizer_files import Files, write_files
from ulysft.runtime.environment import import_deepspeed
from ulysft.shipped import shipped
from ulysft.topology import widest_sequence_parallel
from ulysft.training.run import Run
from ulysft.training.trainer import train_steps

Tensors = dict[str, Tensor]
Record = dict[str, list[int]]

_TINY_LLAMA = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
_TINY_LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}
# In bf16 the limit is a multiple of the error that Transformers has itself in bf16, which is about 1%.
_FP32_ERROR, _TIMES_PLAIN_BF16 = 1e-4, 3
_HINT = (
    "Do not train here until this is fixed. To find the cause, run the doctor again with model.attention=torch, and "
    "then with fewer ranks. To report a bug, run `make gpu-report` in a checkout of ulysft, and attach the file that "
    "it writes."
)


class _Case(NamedTuple):
    ds_config: str
    memory: dict[str, bool]
    description: str  # It begins the sentence that reports this case's result.


# The default settings choose the first when memory is short, and the second when it is plentiful.
_CASES = (
    _Case("zero3_ulysses", {"offload_activations": True}, "With the optimizer, weights and activations offloaded"),
    _Case("zero3_no_offload", {"keep_activations": True}, "With nothing offloaded and all activations kept"),
)


class Stuck(Failure):
    """Some ranks may be inside a collective for good, so the process must end without closing its groups."""


def check_training(config: Config, ranks: Ranks, *, cpu_adam: bool) -> Finding:
    """All ranks call this, and get the same finding."""
    with tempfile.TemporaryDirectory(prefix="ulysft-doctor-", ignore_cleanup_errors=True) as folder:
        return _run_under_watch(ranks, lambda: _trial(config, ranks, Path(folder), cpu_adam))


def _run_under_watch(ranks: Ranks, trial: Callable[[], Finding]) -> Finding:
    """Run the trial in a thread, so that the doctor can still report if a rank crashes or hangs in it."""
    outcome: list[Finding | Failure] = []
    watch_group = dist.new_group(backend="gloo", timeout=ranks.timeout + timedelta(minutes=1))

    def run_trial() -> None:
        try:
            if ranks.device.type == "cuda":
                torch.cuda.set_device(ranks.device)
            outcome.append(trial())
        except Exception as error:  # DeepSpeed, NCCL and the driver each raise different classes.
            outcome.append(Failure(describe_error(error), _HINT))

    thread = threading.Thread(target=run_trial, daemon=True)
    # This is just short of NCCL's timeout, which kills the process.
    deadline = time.monotonic() + 0.95 * ranks.timeout.total_seconds()
    hint = (
        "Pass a longer --timeout. If that does not help, read about hangs in "
        f"{shipped('docs', 'guides', 'troubleshooting.md')}."
    )
    timed_out = Failure("The steps did not finish within --timeout.", hint)
    thread.start()
    while True:
        thread.join(0.5)
        local_state = outcome[0] if outcome else None
        if local_state is None and time.monotonic() > deadline:
            local_state = timed_out
        states: list[Any] = [None] * ranks.launch.world_size
        dist.all_gather_object(states, local_state, group=watch_group)
        for rank, state in enumerate(states):
            if isinstance(state, Failure):
                raise Stuck(
                    f"The trial training run of a tiny model failed on rank {rank}. {state.problem}", state.hint
                )
        if None not in states:
            return states[0]


def _trial(config: Config, ranks: Ranks, folder: Path, cpu_adam: bool) -> Finding:
    import_deepspeed()
    records = _records()
    write_files(folder, ranks.run_on_rank0(lambda: _files(records, cpu_adam)))  # nodes need not share a disk for this
    bf16 = ranks.device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    sp = widest_sequence_parallel(ranks.launch.world_size, _TINY_LLAMA["num_attention_heads"])
    settings = {
        "model": {"name": folder / "model", "attention": config.model.attention},
        "data": {"train": folder / "data.jsonl", "cache_dir": folder / "cache", "share_context": True},
        "train": {"max_steps": 2, "grad_accum": len(records), "sequence_parallel": sp},
        # With these, Adam's first moment is the step's gradient, and the second step has clearly other weights.
        "train.adam_betas": [0, 0.999],
        "train.max_grad_norm": 0,
        "train.lr": 1e-3,
        "train.precision": "bf16" if bf16 else "fp32",
    }
    introduction = (
        f"Trained a tiny Llama for two steps under ZeRO-3, in {settings['train.precision']}, with a sequence-parallel "
        f"size of {sp}, and compared its gradients with those of plain Transformers in fp32."
    )
    findings = []
    for case in _CASES:
        memory = {"head_groups": 2, "tile": 100, "check": False, **case.memory}
        case_config = load_config(None, settings | {"memory": memory}, folder / f"{case.ds_config}.json")
        finding = _train_and_judge(case_config, ranks, records, case.description)
        if finding.level == "fail":
            return replace(finding, text=f"{introduction} {finding.text}")
        findings.append(finding)
    worst = max((finding.metrics or {} for finding in findings), key=lambda metrics: metrics["error"])
    return Finding("training", "ok", " ".join([introduction, *(finding.text for finding in findings)]), metrics=worst)


def _train_and_judge(config: Config, ranks: Ranks, records: list[Record], description: str) -> Finding:
    with Run(config, ranks) as run:
        weights, gradients = [_gather_state(run, "weight")], []
        for _ in train_steps(run):
            weights.append(_gather_state(run, "weight"))
            gradients.append(_gather_state(run, "exp_avg"))
    return ranks.run_on_rank0(lambda: _judge(records, weights, gradients, run.setup.dtype, description))


def _judge(
    records: list[Record], weights: list[Tensors], gradients: list[Tensors], dtype: torch.dtype, description: str
) -> Finding:
    """Compare each step's gradients with Transformers'. `weights` are those before the first step and after each."""
    worst_error = worst_plain_error = 0.0
    for step, step_gradients in enumerate(gradients, 1):
        for name, weight in weights[step - 1].items():
            if torch.equal(weight, weights[step][name]):
                return Finding("training", "fail", f"{description}, step {step} did not update {name}.", _HINT)
        weights_before = {name: tensor.to(dtype) for name, tensor in weights[step - 1].items()}
        exact_gradients = _plain_gradients(records, weights_before, torch.float32)
        plain_gradients = _plain_gradients(records, weights_before, dtype)
        for name, exact in exact_gradients.items():
            error = float((step_gradients[name] - exact).norm() / exact.norm())
            plain_error = float((plain_gradients[name] - exact).norm() / exact.norm())
            limit = max(_FP32_ERROR, _TIMES_PLAIN_BF16 * plain_error)
            if not error <= limit:  # This is also true for NaN.
                text = (
                    f"{description}, the gradient of {name} in step {step} has a relative error of {error:.1e}, which "
                    f"is above the limit of {limit:.1e}."
                )
                return Finding("training", "fail", text, _HINT)
            worst_error, worst_plain_error = max(worst_error, error), max(worst_plain_error, plain_error)
    text = f"{description}, the largest relative error is {worst_error:.1e}"
    text += f" (Transformers itself has {worst_plain_error:.1e} in bf16)." if worst_plain_error else "."
    return Finding("training", "ok", text, metrics={"error": worst_error, "plain_error": worst_plain_error})


def _records() -> list[Record]:
    """Two questions on one document, and two examples to pack. No length is a multiple of a tile."""
    random = torch.Generator().manual_seed(0)

    def draw(count: int) -> list[int]:
        return torch.randint(3, _TINY_LLAMA["vocab_size"], (count,), generator=random).tolist()

    document = draw(321)
    pairs = [(document + draw(9), draw(23)), (document + draw(4), draw(41))]
    pairs += [(draw(170), draw(31)), (draw(50), draw(27))]
    return [{"input_ids": prompt + answer, "labels": [IGNORE] * len(prompt) + answer} for prompt, answer in pairs]


def _plain_model() -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_TINY_LLAMA, initializer_range=0.05))


def _files(records: list[Record], cpu_adam: bool) -> Files:
    torch.manual_seed(0)
    model = _plain_model()
    return {
        "model/config.json": model.config.to_json_string().encode(),
        "model/model.safetensors": save(model.state_dict(), {"format": "pt"}),
        "data.jsonl": "".join(json.dumps(record) + "\n" for record in records).encode(),
        **{f"{case.ds_config}.json": _ds_json(case.ds_config, cpu_adam) for case in _CASES},
    }


def _ds_json(name: str, cpu_adam: bool) -> bytes:
    values = json.loads(shipped("ds_configs", f"{name}.json").read_text())
    # So that a tiny model is partitioned, and its gradients are sent in several parts, as a real one's are.
    values["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "sub_group_size": 100_000}
    if "offload_optimizer" in values["zero_optimization"]:
        values["optimizer"] = {"type": "AdamW", "params": {"torch_adam": not cpu_adam}}
    return json.dumps(values).encode()


def _gather_state(run: Run, kind: str) -> Tensors:
    return {name: run.gather_parameter(name, kind) for name in run.engine.shapes}


def _plain_gradients(records: list[Record], weights: Tensors, dtype: torch.dtype) -> Tensors:
    """Return the gradients that plain Transformers gives on the CPU, with each example run alone."""
    model = _plain_model()
    for name, parameter in model.named_parameters():  # the rotary frequencies stay float32
        parameter.data = weights[name].to(dtype)
    losses = []
    for record in records:
        logits, labels = model(torch.tensor([record["input_ids"]])).logits[0, :-1], torch.tensor(record["labels"][1:])
        losses.append(torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")[labels != IGNORE])
    torch.cat(losses).mean().backward()
    return {name: parameter.grad.float() for name, parameter in model.named_parameters()}
