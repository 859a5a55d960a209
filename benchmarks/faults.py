"""Kill a rank with SIGKILL at random moments. Each time, the same command must then end with the same weights.

    python -m benchmarks.faults [--kills 30] [--seed 0]

The moments are spread over the whole run, over its saves and over the final export. Once training has begun, the
other rank has to end by itself. While they are still connecting it cannot tell a dead peer from a slow one, and waits
for `train.timeout`: there the script ends it, as every launcher does.
"""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file

from tests.support.ranks import metrics, start, ulysft
from tests.support.tiny import example, tiny_model, write_jsonl

STEPS = 6


def kill_once(argv: list[str], out: Path, aim: str, seconds: float, rng: random.Random) -> str:
    """Says what the kill interrupted, going by what it left."""
    job = start(2, *argv, f"output_dir={out}")
    if aim == "anywhere":
        time.sleep(rng.uniform(0, seconds))
    else:
        step = rng.randrange(2, STEPS + 1, 2)
        target = out / "final" if aim == "export" else out / f"checkpoints/step-{step}"
        job.wait_until(lambda: target.exists() or target.with_name(f".{target.name}.partial").exists())
        time.sleep(rng.uniform(0, 0.04))
    victim = job.processes[0 if aim == "export" else rng.randrange(2)]  # the first rank writes the export
    exporting, saving = (out / ".final.partial").exists(), any(out.glob("checkpoints/.step-*"))
    victim.kill()
    if not (out / "run.json").exists():
        for process in job.processes:
            process.join(1)
            process.kill()
    if not job.wait(120).statuses.count(-9) or (out / "final").exists():
        return "the end"
    return (
        "the export" if exporting else "a save" if saving else "a step" if (out / "run.json").exists() else "start-up"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, hits, worst = random.Random(args.seed), Counter[str](), 0.0

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = tiny_model(folder / "model", hidden_size=144, intermediate_size=4096)
        data = write_jsonl(folder / "data.jsonl", [example(40 + 9 * n, 1 + n % 4, n) for n in range(13)])
        argv = ["train", f"model.name={model}", f"data.train={data}", f"data.cache_dir={folder}/cache"]
        argv += ["train.sequence_parallel=2", f"train.max_steps={STEPS}", "train.save_every=2", "train.lr=1e-3"]
        ulysft(2, *argv, f"output_dir={folder}/whole").expect(0)
        expected = load_file(folder / "whole/final/model.safetensors")
        started = time.monotonic()
        ulysft(2, *argv, f"output_dir={folder}/timed").expect(0)
        seconds = time.monotonic() - started

        for kill in range(args.kills):
            with tempfile.TemporaryDirectory(dir=folder) as out_name:
                out = Path(out_name)
                hit = kill_once(argv, out, ("anywhere", "save", "anywhere", "save", "export")[kill % 5], seconds, rng)
                ulysft(2, *argv, f"output_dir={out}").expect(0)
                found = load_file(out / "final/model.safetensors")
                gap = max(float((found[key] - tensor).abs().max()) for key, tensor in expected.items())
                if [line["step"] for line in metrics(out)] != list(range(1, STEPS + 1)):
                    sys.exit(f"After kill {kill + 1}, metrics.jsonl does not hold each step once.")
            hits[hit] += 1
            worst = max(worst, gap)
            print(f"kill {kill + 1:2} in {hit:10}: weights differ by {gap:g}", flush=True)
    print(f"{', '.join(f'{count} in {hit}' for hit, count in hits.items())}. None hung. Largest difference: {worst:g}")
    sys.exit(1 if worst else 0)


if __name__ == "__main__":
    main()
