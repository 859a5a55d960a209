"""The parts of `make gpu-report`. Each runs in its own process: python -m benchmarks.report_parts PART OUT SCRATCH."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import psutil

from benchmarks.checks import agreement, measured, median_seconds, speed_up, step_memory
from benchmarks.group import Runs, run_arms
from benchmarks.workload import LLAMA_8B, Shape, Trial, Workload, cores, write_files, write_model
from ulysft import versions
from ulysft.errors import Failure
from ulysft.runtime import disk
from ulysft.topology import free_port
from ulysft.units import format_size

# Four layers of Llama-3.1-8B. With its vocabulary too, a step this short would mostly update embeddings.
LAYERS_OF_8B = replace(LLAMA_8B, layers=4, vocabulary=8192)
TOY = Shape(hidden=64, mlp=224, heads=4, kv_heads=2, layers=2, vocabulary=256)
TOY_SHORTER = 64  # without a GPU, every length is divided by this
LONGEST = 131_072
# Real rows have any length, and a kernel may be fast only at powers of two.
ROW_LENGTHS = (20_000, 32_768, 50_000, LONGEST - 1, LONGEST)


@dataclass
class Report:
    """A part's figures. They are saved as they come, because the part may be ended at any moment."""

    path: Path
    scratch: Path
    values: dict[str, Any] = field(default_factory=dict)

    def add(self, *lines: str, **figures: Any) -> None:
        self.values |= figures | {"summary": [*self.values.get("summary", []), *lines]}
        disk.write_text(self.path, json.dumps(self.values))


def machine(report: Report) -> bool:
    import torch

    from ulysft.cluster.doctor import software

    names = [torch.cuda.get_device_name(index) for index in range(_gpus())]
    settings = ("NCCL_", "PYTORCH_", "CUDA_VISIBLE", "HIP_VISIBLE", "OMP_NUM", "DS_")
    report.add(
        f"{len(names)} x {names[0]}"
        if names
        else "No GPU: every part runs at a toy size, and its figures mean little.",
        gpus=names,
        platform=platform.platform(),
        cores=cores(),
        host_memory=psutil.virtual_memory().total,
        versions=software.installed_versions() | {"trl": versions.installed_version("trl")},
        runtime={"cuda": torch.version.cuda, "rocm": torch.version.hip, "cudnn": torch.backends.cudnn.version()},
        environment={name: value for name, value in os.environ.items() if name.startswith(settings)},
    )
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total,power.limit", "--format=csv"]
        report.add(nvidia_smi=subprocess.run(query, capture_output=True, text=True).stdout.splitlines())
    return True


def doctor(report: Report) -> bool:
    """On every GPU, with its two steps against plain Transformers."""
    ranks = _gpus() or 2
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]
    argv = ["-m", "ulysft", "doctor", "--json", "--timeout=2m", f"output_dir={report.scratch}"]
    env = {"OMP_NUM_THREADS": str(max(1, cores() // ranks))} | os.environ
    done = subprocess.run([sys.executable, *torchrun * (ranks > 1), *argv], env=env, stdout=subprocess.PIPE, text=True)
    if not done.stdout:
        raise Failure(f"The doctor ended with status {done.returncode}, and without a report.")
    found = json.loads(done.stdout)
    shown = [one for one in found["findings"] if one["level"] != "ok" or one["check"] == "training"]
    report.add(*(f"{one['level']}, {one['check']}: {one['text']}" for one in shown), findings=found["findings"])
    return found["ok"]


def tests(report: Report) -> bool:
    """Only the files that have GPU tests are read: the others import packages that this machine need not have."""
    _require("pytest", "pytest-timeout")
    marked = re.compile(r"pytest\.mark\.(gpu|cuda)")
    files = [str(file) for file in sorted(Path("tests").rglob("test_*.py")) if marked.search(file.read_text())]
    results = report.scratch / "tests.xml"
    options = ["-m", "gpu or cuda", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junit-xml={results}"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *files]).returncode
    outcomes = {
        case.attrib["name"]: next((one.tag for one in case if one.tag in ("failure", "error", "skipped")), "passed")
        for case in ElementTree.parse(results).iter("testcase")
    }
    kinds = list(outcomes.values())
    report.add(", ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds)), tests=outcomes)
    return status == 0


def kernels(report: Report) -> bool:
    """Each kernel's check, then its speed forward and backward, on a quarter of Llama-8B's heads."""
    import torch

    from ulysft.batch import Segment
    from ulysft.mixers.attention import kernel_choice
    from ulysft.mixers.attention.blocks import target_spans

    device, dtype = (torch.device("cuda", 0), torch.bfloat16) if _gpus() else (torch.device("cpu"), torch.float32)
    long = _scaled(LONGEST)
    window, answer = long // 32, _scaled(400)
    row = partial(kernel_choice.KernelShapes, 8, 2, 128)
    document, piece = [Segment(0, long)], long // 128
    rows = {  # each with its attended pairs
        **{f"one row of {n:,}": (row([Segment(0, n)]), n**2 / 2) for n in map(_scaled, ROW_LENGTHS)},
        f"128 packed examples of {piece:,}": (row([Segment(n * piece, piece) for n in range(128)]), 64 * piece**2),
        f"a window of {window:,} on {long:,}": (row(document, window), window * (long - window / 2)),
        f"{answer} queries on {long:,} keys": (
            row(document, spans=target_spans(document, range(long - answer, long))),
            answer * (long - answer / 2),
        ),
    }
    found: dict[str, Any] = {}
    # PyTorch's own come first: flash-attn 4 compiles as it goes, and may use up the time.
    for kind in reversed(kernel_choice.allowed_kernels(device, dtype, 128, "auto")):
        verdict = kernel_choice.examine_kernel(kind, device, dtype, row(document))
        entry = found[kind.title] = {"installed": verdict.installed, "problem": verdict.problem, "speed": {}}
        report.add(f"{kind.title}: {verdict.problem or 'passes its check'}", kernels=found)
        for name, (shapes, pairs) in rows.items() if verdict.kernel else ():
            timing = kernel_choice.time_kernel(verdict, device, dtype, shapes)
            if timing.problem:
                entry["problem"] = timing.problem
                report.add(f"  {name}: {timing.problem}")
                continue
            # Two matrix products forward and five backward.
            flops = 14 * pairs * shapes.heads * shapes.head_dim / timing.seconds
            entry["speed"][name] = {"seconds": timing.seconds, "flops_per_second": flops}
            report.add(f"  {name}: {timing.seconds * 1000:,.1f} ms, {flops / 1e12:.3g} TFLOP/s")
    return not any(entry["installed"] and entry["problem"] for entry in found.values())


def rates(report: Report) -> bool:
    """The rates from which `ulysft plan` estimates a step's time, measured on single operations."""
    from benchmarks.arms.rates import rates_of

    trial = _trial("rates", _scaled(LONGEST), "zero3_ulysses", report)
    (steps,) = run_arms({"rates": trial}, alternate=False, weigh=False, say=print).values()
    reached = rates_of(steps[-1], trial.workload.ranks)
    report.add(
        f"matrix products: {reached.matmul / 1e12:.3g} TFLOP/s; attention: {reached.attention / 1e12:.3g} TFLOP/s, "
        f"or {reached.short_attention / 1e12:.3g} on short blocks",
        f"element-wise work: {reached.memory_bandwidth / 1e9:,.0f} GB/s; "
        f"copies to the host: {reached.host_link / 1e9:.3g} GB/s",
        f"Adam on the host: {reached.host_adam / 1e9:.3g} billion parameters a second",
        rates=reached._asdict(),
    )
    return True


def layers(length: int, ds_config: str, report: Report, *, keep_activations: bool) -> bool:
    """Three steps of ulysft, with its memory against the plan's, and then three of TRL."""
    from benchmarks import planned

    gpus, length = _gpus(), _scaled(length)
    ours = replace(_trial("ulysft", length, ds_config, report), memory={"keep_activations": keep_activations})
    shape, ranks, device = LAYERS_OF_8B if gpus else TOY, ours.workload.ranks, ours.workload.device
    runs: Runs = {}

    def run(arm: str) -> str:
        runs.update(run_arms({arm: replace(ours, arm=arm)}, alternate=False, weigh=True, say=print))
        return f"{median_seconds(runs[arm]):.2f} s a step, {format_size(step_memory(runs[arm]))} of step memory"

    activations = "kept" if keep_activations else "recomputed"
    title = f"{shape.layers} layers, {length:,} tokens, sp {ranks}, {ds_config}, activations {activations}"
    report.add(title, model=asdict(shape), tokens=length, ranks=ranks)
    report.add(f"ulysft: {run('ulysft')}", steps=runs)
    footprint = planned.footprint_of(ours.config(), world_size=ranks, device=device)
    memory = {"step": {"planned": planned.step_part(footprint), "measured": step_memory(runs["ulysft"])}}
    if gpus:
        tensors = sum(footprint.device.values()) - footprint.device["CUDA context"]
        memory["GPU"] = {"planned": tensors, "measured": max(step["peak"] for step in measured(runs["ulysft"]))}
    for name, sizes in memory.items():
        sizes["ratio"] = sizes["measured"] / sizes["planned"]
        report.add(f"{name} memory: {sizes['ratio']:.2f}x the planned {format_size(sizes['planned'])}", memory=memory)

    _require("trl")
    report.add(f"TRL: {run('trl')}")
    check, (ratio, _) = agreement(runs, "bf16" if gpus else "fp32"), speed_up(runs["ulysft"], runs["trl"])
    report.add(
        f"{ratio:.2f}x TRL's speed. The last layer is computed only at labels, which counts for more in "
        f"{shape.layers} layers than in 32.",
        f"Losses differ by {check['loss']:.1e} and gradient norms by {check['grad_norm']:.1e}"
        + ("." if check["agree"] else ", which is too much."),
        speed_against_trl=ratio,
        agreement=check,
    )
    return check["agree"]


def _trial(arm: str, length: int, ds_config: str, report: Report) -> Trial:
    """Write the files for three steps on rows of this length. The model is written once, for all parts."""
    gpus = _gpus()
    shape, device = (LAYERS_OF_8B, "cuda") if gpus else (TOY, "cpu")
    ranks = max(n for n in (1, 2, 4, 8) if n <= max(1, gpus))
    work, model = Workload(shape, (_scaled(LONGEST),), ranks, device, ds_config), report.scratch / "model"
    if not model.exists():
        write_model(work, str(disk.temporary_path(model)))
        disk.temporary_path(model).rename(model)
    work, folder = replace(work, model=str(model), lengths=(length,) * 3), Path(tempfile.mkdtemp(dir=report.scratch))
    write_files(work, folder)
    return Trial(arm, work, folder)


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()


def _scaled(length: int) -> int:
    return length if _gpus() else length // TOY_SHORTER


def _require(*packages: str) -> None:
    if missing := [name for name in packages if not versions.installed_version(name)]:
        raise Failure(f"This needs {' and '.join(missing)}. Run `pip install -e '.[bench,test]'`, or `make test`.")


PARTS: dict[str, Callable[[Report], bool]] = {
    "machine": machine,
    "doctor": doctor,
    "tests": tests,
    "kernels": kernels,
    "rates": rates,
    "layers-32k": partial(layers, LONGEST // 4, "zero3_ulysses", keep_activations=False),
    "layers-50k": partial(layers, 50_000, "zero3_no_offload", keep_activations=True),
    "layers-128k": partial(layers, LONGEST, "zero3_ulysses", keep_activations=False),
}


def main(name: str, out: str, scratch: str) -> int:
    report = Report(Path(out), Path(scratch))
    try:
        return int(not PARTS[name](report))
    except Failure as failure:
        report.add(str(failure).splitlines()[0], error=str(failure))
        return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
