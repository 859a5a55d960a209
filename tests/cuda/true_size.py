"""Train a model of true size on the CUDA stub without values, as rank 0 of several, and print what a step took.

    python -m tests.cuda.stub --gpus 8 python -m tests.cuda.true_size llama-8b 128Ki [key=value ...]

The run itself is real: DeepSpeed's CUDA accelerator, ProcessGroupNCCL, PyTorch's allocator and Inductor's kernels.
Memory and launches are counted. Times come from a simulated clock, and are not a GPU's.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

from ulysft.runtime.environment import import_deepspeed, prepare_environment
from ulysft.units import parse_count

# The simulated host is taken to run Python twice as fast as the machine that the stub runs on.
HOST_SECONDS_PER_CPU_SECOND = 0.5
ANSWER_TOKENS = 128
ROLLOUT_TOKENS = 4096


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a name from `MODELS` in stand_ins.py, such as llama-8b")
    parser.add_argument("tokens", help="the length of the row, such as 50000 or 128Ki")
    parser.add_argument("settings", nargs="*", metavar="key=value")
    parser.add_argument("--host-memory", type=int, default=1000, metavar="GIB")
    # ZeRO-3 records the order of the layers in the first step, and prefetches by it from the second on.
    parser.add_argument("--steps", type=int, default=3, help="the last one is counted (default: %(default)s)")
    parser.add_argument("--clock", action="store_true", help="simulate the time of each stream")
    parser.add_argument(
        "--rollouts", type=int, metavar="N", help="train by GRPO on N rollouts after a prompt of `tokens`"
    )
    parser.add_argument("--last-slice", action="store_true", help="take the last slice of the row, not the first")
    args = parser.parse_intermixed_args()

    prepare_environment()
    import_deepspeed()
    from tests.cuda import stand_ins
    from ulysft import load_config

    if args.model not in stand_ins.MODELS:
        parser.error(f"Choose a model from {', '.join(stand_ins.MODELS)}.")
    tokens = parse_count(args.tokens, "tokens")
    with tempfile.TemporaryDirectory() as scratch, stand_ins.rank_zero_without_values(args.host_memory << 30) as ranks:
        folder = Path(scratch)
        if args.rollouts:
            data = stand_ins.write_rollouts(folder / "data.parquet", tokens, args.rollouts, ROLLOUT_TOKENS)
            data_settings = [f"data.train={data}", "task=grpo"]
        else:
            data = stand_ins.write_document(folder / "data.jsonl", tokens, ANSWER_TOKENS)
            data_settings = [f"data.train={data}", f"data.seq_len={tokens}"]
        settings = [
            f"model.name={stand_ins.write_sparse_model(args.model, folder / 'model')}",
            *data_settings,
            *[f"output_dir={folder / 'run'}", f"data.cache_dir={folder / 'cache'}"],
            *[f"train.max_steps={args.steps}", f"train.sequence_parallel={ranks}", "train.grad_accum=1"],
            *["model.attention=cudnn", *args.settings],
        ]
        own_slice = stand_ins.with_the_last_slice() if args.last_slice else contextlib.nullcontext()
        with contextlib.redirect_stdout(sys.stderr), own_slice:
            result = measure(load_config(None, settings), args.clock)
    print(json.dumps(result, indent=1))


def measure(config, with_clock):
    """Return the counts of the run's last step, and the highest peak of all its steps."""
    import torch

    from tests.cuda import stand_ins
    from tests.cuda.stub import counters
    from ulysft.training.run import Run
    from ulysft.training.trainer import train_steps

    run = Run(config)
    with stand_ins.large_host_tensors_untouched():
        run.load_model()
    plan = run.setup.footprint.device
    result = {
        "device": torch.cuda.get_device_name(),
        "ds_config": run.config.ds_config,
        "rows": run.spec.corpus.rows,
        "row_tokens": run.spec.corpus.seq_len,
        "settings": run.setup.memory.settings(),
        "kernels": sorted({kernel.title for kernel in run.setup.kernels.values()}),
        "layers_with_experts": len(run.setup.memory_model.model_spec.routings),
        "expert_format": getattr(run.setup.param_counts.expert_format, "title", None),
        "planned_bytes": sum(plan.values()) - plan["CUDA context"],
    }
    if with_clock:
        counters.start_clock(HOST_SECONDS_PER_CPU_SECOND)
    update, at_update = run.engine.update, []

    def update_without_host_work(lr):
        at_update[:] = counters.now(), counters.compute_seconds()
        with stand_ins.large_host_tensors_untouched():
            return update(lr)

    run.engine.update = update_without_host_work
    steps = train_steps(run)
    peaks = [next(steps)["peak_memory"] for _ in range(run.plan.max_steps - 1)]
    torch.cuda.synchronize()
    counters.take_counts()
    began, busy_before = counters.now(), counters.compute_seconds()
    with counters.host_waits() as waits, stand_ins.timed_attention() as pairs:
        peaks.append(next(steps)["peak_memory"])
    counts = counters.take_counts()
    kernels = {name[:160]: count for name, count in counts.most_common() if name.startswith("kernel ")}
    result |= {
        "peak_bytes": max(peaks),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "launches": counts["launches"],
        "host_waits": dict(waits),
        "bytes_over_pcie": counts["bytes to the device"] + counts["bytes to the host"],
        "cudnn_share_of_pairs": pairs["cuDNN"] / max(1, pairs.total()),
        "new_cudnn_plans": counts["cuDNN plans"],
        "most_launched": dict(list(kernels.items())[:12]),
    }
    if with_clock:
        seconds, busy = at_update[0] - began, at_update[1] - busy_before
        result["simulated_idle_share_before_the_update"] = 1 - busy / seconds
        result["simulated_step_seconds"] = counters.now() - began
        result["simulated_idle_share"] = 1 - (counters.compute_seconds() - busy_before) / (counters.now() - began)
    return result


if __name__ == "__main__":
    main()
