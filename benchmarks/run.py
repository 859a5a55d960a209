"""Run ulysft and its peers on the same weights, data and ZeRO settings, and compare their time and memory.

    python -m benchmarks.run                    every part, on the reference shape
    python -m benchmarks.run speed memory       some parts
    python -m benchmarks.run against --against main
    python -m benchmarks.run speed --model meta-llama/Llama-3.1-8B --length 128Ki --ranks 8

The exit status is 1 if an arm fails or the arms' losses disagree. A missed target is printed, and is no error.
"""

import argparse
import json
import platform
import signal
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks import counted, long_rows, parts
from benchmarks.hardware import refuse_the_cuda_stub
from benchmarks.other_tree import copy_tree
from benchmarks.parts import Bench, Result
from benchmarks.workload import REFERENCE_LENGTH, cores
from ulysft.config.deepspeed.json_file import DeepSpeedJson
from ulysft.errors import Failure, UserError, suggest
from ulysft.units import format_duration, format_size, parse_count

PARTS = parts.PARTS | long_rows.PARTS | counted.PARTS
SHORTEST = 256


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.run", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    add("--model", help="a Hugging Face id or folder (default: each part's small random model)")
    add("--length", help=f"tokens in an example, such as 128Ki (default: {REFERENCE_LENGTH}); for scaling, the longest")
    add("--ranks", help="ranks on this node, all in one sequence-parallel group (default: every GPU, or 2 on the CPU)")
    add("--steps", help="measured steps of each arm (default: 1 to 5, by the part's cost)")
    add("--ds_config", default="zero3_ulysses", help="the DeepSpeed JSON of every arm (default: %(default)s)")
    add("--against", help="a commit or a checkout of ulysft, for the part that compares this tree with it")
    add("--out", type=Path, help="the JSON file to write (default: runs/bench/DATE-TIME.json)")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    args = parser.parse_args(argv)
    out = args.out or Path(time.strftime("runs/bench/%Y%m%d-%H%M%S.json"))
    try:
        refuse_the_cuda_stub()
        for name in set(args.parts) - PARTS.keys():
            raise UserError(f"There is no part {name}.{suggest(name, PARTS)} Give any of {', '.join(PARTS)}.")
        if "against" in args.parts and not args.against:
            raise UserError("The part `against` needs a version to compare with. Give --against COMMIT or FOLDER.")
        if out.exists() and not args.overwrite:
            raise UserError(f"{out} exists. Give another --out, or --overwrite.")
        out.parent.mkdir(parents=True, exist_ok=True)
        # Beside the results: a real model's copy may not fit in /tmp.
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=out.parent) as scratch:
            bench = _bench(args, Path(scratch).absolute())
            # With --model the other forms would repeat the quick one.
            idle = {"against": not args.against} | dict.fromkeys(
                ("speed-full", "hybrid", "experts", "packed", "mamba", "sparse", "sparse-scaling", "times"), args.model
            )
            names = args.parts or [name for name in PARTS if not idle.get(name)]
            results = _run(bench, names, out)
    except (UserError, OSError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "Stopped.\n")
    print(f"\n{table(results)}\n\nWrote {out}.")
    return int(not all(_is_sound(result) for result in results.values()))


def table(results: dict[str, Result]) -> str:
    lines = [f"{'measure':<68} {'result':>8}  target"]
    for name, result in results.items():
        if not _is_sound(result):
            lines.append(f"{name}: no result, because {'an arm failed' if 'error' in result else 'the arms disagree'}")
            continue
        for line in result["measures"]:
            verdict = "met" if line["met"] else "MISSED"
            target = "-" if line["target"] is None else f"{line['bound']} {line['target']:g}: {verdict}"
            lines.append(f"{line['name']:<68} {line['value']:>8.3f}  {target}")
    return "\n".join(lines)


def _bench(args: argparse.Namespace, scratch: Path) -> Bench:
    length, ranks, steps = (
        None if (text := getattr(args, key)) is None else parse_count(text, f"--{key}")
        for key in ("length", "ranks", "steps")
    )
    DeepSpeedJson.read(args.ds_config)
    import torch

    gpus = torch.cuda.device_count()
    ranks = ranks or gpus or 2
    if 0 < gpus < ranks:
        raise UserError(f"--ranks is {ranks}, but this node has {gpus} GPUs. Give {gpus} or fewer.")
    if (length or REFERENCE_LENGTH) % ranks or (length or REFERENCE_LENGTH) < SHORTEST:
        raise UserError(f"The peers cut a row evenly. Give a --length from {SHORTEST} up that {ranks} ranks divide.")
    other = copy_tree(args.against, scratch / "other") if args.against else None
    return Bench("cuda" if gpus else "cpu", ranks, args.model, length, steps, args.ds_config, other, scratch, _say)


def _run(bench: Bench, names: list[str], out: Path) -> dict[str, Result]:
    results: dict[str, Result] = {}
    machine = _machine(bench)
    _say(f"{bench.ranks} ranks on {machine['name']}, {bench.precision}, {bench.ds_config}")
    for name in dict.fromkeys(names):
        _say(f"\n{name}")
        began = time.monotonic()
        try:
            result = PARTS[name](bench)
        except UserError:
            raise
        except Failure as failure:  # a peer that runs out of memory should not cost the other parts
            result = {"error": str(failure)}
        results[name] = result | {"elapsed": time.monotonic() - began}
        _say(_summary(results[name]))
        out.write_text(json.dumps({"machine": machine, "parts": results}, indent=1) + "\n")
    return results


def _summary(result: Result) -> str:
    if "error" in result:
        return result["error"]
    lines = [f"{arm:<22} median step {seconds:.2f} s" for arm, seconds in result.get("seconds", {}).items()]
    lines += [f"{arm:<22} step memory {format_size(size)}" for arm, size in result.get("bytes", {}).items()]
    lines += [f"{arm:<22} peak memory {format_size(size)}" for arm, size in result.get("peak_bytes", {}).items()]
    if (check := result.get("agreement")) and (len(result.get("steps", ())) > 1 or not check["agree"]):
        verdict = "The arms agree" if check["agree"] else "THE ARMS DISAGREE"
        lines.append(f"{verdict}: losses differ by {check['loss']:.1e}, gradient norms by {check['grad_norm']:.1e}.")
    return "\n".join(f"  {line}" for line in [*lines, f"This part took {format_duration(result['elapsed'])}."])


def _machine(bench: Bench) -> dict[str, Any]:
    import torch

    try:
        versions = {name: version(name) for name in ("torch", "deepspeed", "transformers", "accelerate", "trl")}
    except PackageNotFoundError as error:
        raise UserError(f"{error.name} is not installed. Run `pip install -e '.[bench]'`.") from None
    name = torch.cuda.get_device_name() if bench.device == "cuda" else f"{cores()} {platform.machine()} CPU cores"
    run = {"device": bench.device, "ranks": bench.ranks, "precision": bench.precision, "date": time.strftime("%F")}
    return {"name": name, **run, "versions": versions}


def _is_sound(result: Result) -> bool:
    """A part that compares no arms has no agreement."""
    return "error" not in result and result.get("agreement", {"agree": True})["agree"]


def _say(text: str) -> None:
    print(text, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the ranks and the scratch folder go too
    sys.exit(main())
