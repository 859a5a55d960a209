"""Check and measure ulysft on this machine's GPUs, and write all of it to one file that can be sent in.

It needs no network and no tokenizer. Each part runs in a process of its own, so one that crashes or runs out of time
costs only itself. Name some parts to run only those. Without a GPU the same parts run at toy sizes. The exit status
is 1 if a part failed.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.hardware import refuse_the_cuda_stub
from ulysft.errors import UserError
from ulysft.units import format_duration, parse_duration

FORMAT = 1
TOP = Path(__file__).parents[1]


class Part(NamedTuple):
    command: list[str]  # it is given a JSON file to write, and a scratch folder
    share: float  # of the time limit, that earlier parts must leave it


def _part(name: str, share: float) -> Part:
    return Part([sys.executable, "-m", "benchmarks.report_parts", name], share)


# The doctor comes early: it compiles DeepSpeed's optimizer, with the time that the others do not need.
PARTS = {
    "machine": _part("machine", 0.02),
    "doctor": _part("doctor", 0.12),
    "tests": _part("tests", 0.12),
    "rates": _part("rates", 0.03),
    "kernels": _part("kernels", 0.06),
    "layers-32k": _part("layers-32k", 0.14),
    "layers-50k": _part("layers-50k", 0.14),
    "layers-128k": _part("layers-128k", 0.2),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("make gpu-report ARGS=...", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, help="a new JSON file (default: runs/gpu-report-DATE-TIME.json)")
    parser.add_argument("--time-limit", default="15m", help="for all parts together (default: %(default)s)")
    args = parser.parse_args(argv)
    out = args.out or Path(time.strftime("runs/gpu-report-%Y%m%d-%H%M%S.json"))
    try:
        refuse_the_cuda_stub()
        seconds = parse_duration(args.time_limit, "--time-limit")
        for name in set(args.parts) - PARTS.keys():
            raise UserError(f"There is no part {name}. Give any of {', '.join(PARTS)}.")
        if out.exists():
            raise UserError(f"{out} exists. Give another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        chosen = {name: part for name, part in PARTS.items() if name in ("machine", *(args.parts or PARTS))}
        results = run_parts(chosen, out, seconds)
    except (UserError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"Stopped. {out} has the parts that had ended.\n")
    failed = [name for name, result in results.items() if result["status"] != "ok"]
    print(f"\nNot ok: {', '.join(failed) or 'none'}. Wrote {out}.")
    return int(bool(failed))


def run_parts(parts: Mapping[str, Part], out: Path, seconds: float) -> dict[str, dict[str, Any]]:
    """`out` is written anew after each part."""
    results: dict[str, dict[str, Any]] = {}
    started = time.monotonic()
    # Beside the report: the model's files may not fit in /tmp.
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=out.parent) as scratch:
        for name, part in parts.items():
            print(f"{name}:", flush=True)
            later = sum(one.share for other, one in parts.items() if other != name and other not in results)
            limit = seconds * (1 - later) - (time.monotonic() - started)
            results[name] = result = _run(part, Path(scratch).absolute() / name, limit)
            for line in [*result.get("summary", []), f"{result['status']}, after {format_duration(result['seconds'])}"]:
                print(f"  {line}", flush=True)
            report = {"format": FORMAT, "date": time.strftime("%F"), "seconds": time.monotonic() - started}
            out.write_text(json.dumps(report | {"parts": results}, indent=1) + "\n")
    return results


def _run(part: Part, stem: Path, limit: float) -> dict[str, Any]:
    """The status, what the part had written by its end, and the end of its output if it did not end well."""
    figures, log, started = stem.with_suffix(".json"), stem.with_suffix(".log"), time.monotonic()
    path = os.pathsep.join(filter(None, [str(TOP), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTHONPATH": path}
    with log.open("wb") as output:
        command = [*part.command, str(figures), str(stem.parent)]
        process = psutil.Popen(command, cwd=TOP, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    try:
        status = "failed" if process.wait(max(0, limit)) else "ok"
    except psutil.TimeoutExpired:
        status = "out of time"
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in (*process.children(recursive=True), process):  # ranks would keep the GPU from the next part
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()
        process.wait()
    result = {"status": status, "seconds": time.monotonic() - started}
    result |= json.loads(figures.read_text()) if figures.exists() else {}
    if status != "ok":
        result["output"] = log.read_text(errors="replace").splitlines()[-150:]
        result.setdefault("summary", result["output"][-1:])
    return result


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the part and the scratch folder go too
    sys.exit(main())
