"""Draw the results of `python -m benchmarks.run`: a panel each for speed, memory, scaling and the plan.

    python -m benchmarks.plot runs/bench/*.json --out performance.png

Where several files have the same part, the last one counts.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

Parts = dict[str, dict[str, Any]]

OURS, PEER, INK = "#1f6feb", "#9aa5b1", "#24292f"
MIB = 2**20
RACES = {
    "speed": "1 question,\nquick form",
    "speed-full": "1 question,\nfull form",
    "questions": "8 questions\na document",
    "reward": "reward\nmodel",
    "hybrid": "Qwen3.5\nform",
    "experts": "expert\nform",
    "mamba": "Nemotron\nform",
}


def read(paths: list[Path]) -> tuple[str, Parts]:
    """A caption that says where the figures were measured, and the parts whose arms ran and agreed."""
    captions, parts = set(), {}
    for path in paths:
        try:
            found = json.loads(path.read_bytes())
            captions.add("Measured with {ranks} ranks on {name}, in {precision}".format(**found["machine"]))
            parts |= found["parts"]
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} holds no results. Give a file that `python -m benchmarks.run` wrote.") from None
    if len(captions) > 1:
        raise ValueError("The files come from different machines or rank counts. Plot each set by itself.")
    sound = {name: part for name, part in parts.items() if part.get("agreement", {}).get("agree")}
    if not sound:
        raise ValueError("No part in these files has a result. Run `python -m benchmarks.run` again.")
    return captions.pop(), sound


def speed(axes: Axes, parts: Parts) -> None:
    names = [name for name in RACES if name in parts]
    bars = axes.barh([RACES[name] for name in names], [parts[name]["measures"][0]["value"] for name in names], 0.6)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle="--")
    axes.set(title="Speed against TRL (more is better)", xlabel="examples a second; TRL is 1", xmargin=0.15)
    axes.invert_yaxis()


def memory(axes: Axes, parts: Parts) -> None:
    sizes = parts["memory"]["bytes"]
    labels = [f"ulysft,\n{name}" if "=" in name else name for name in sizes]
    colors = [OURS if label.startswith("ulysft") else PEER for label in labels]
    bars = axes.barh(labels, [size / MIB for size in sizes.values()], 0.6, color=colors)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(title="Step memory (less is better)", xlabel="MiB on the fullest rank", xmargin=0.15)
    axes.invert_yaxis()


def scaling(axes: Axes, parts: Parts) -> None:
    lengths = parts["scaling"]["workload"]["lengths"]
    sizes = [size / MIB for size in parts["scaling"]["bytes"].values()]
    linear = [sizes[0] * length / lengths[0] for length in lengths]
    axes.loglog(lengths, sizes, "o-", label="ulysft")
    axes.loglog(lengths, linear, "--", color=PEER, label="in proportion to length")
    axes.set_xticks(lengths, [f"{length:,}" for length in lengths])
    axes.set_yticks(linear, [f"{size:,.0f}" for size in linear])
    axes.minorticks_off()
    axes.set(title="Step memory against length", xlabel="tokens in the row", ylabel="MiB on the fullest rank")
    axes.legend(frameon=False)


def plan(axes: Axes, parts: Parts) -> None:
    shapes = parts["plan"]["shapes"]
    for key, label, shift, color in (
        ("planned", "planned (simulated)", -0.2, PEER),
        ("measured", "measured", 0.2, OURS),
    ):
        places = [index + shift for index in range(len(shapes))]
        bars = axes.bar(places, [shape[key] / MIB for shape in shapes.values()], 0.38, color=color, label=label)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2)
    axes.set_xticks(range(len(shapes)), list(shapes))
    axes.set(title="The plan against the measured peak", ylabel="step memory, MiB", ymargin=0.3)
    axes.legend(frameon=False, ncols=2, loc="upper center")


def draw(caption: str, parts: Parts, out: Path) -> None:
    needs: dict[Callable[[Axes, Parts], None], set[str]] = {speed: set(RACES)}
    needs |= {panel: {panel.__name__} for panel in (memory, scaling, plan)}
    panels = [panel for panel, names in needs.items() if names & parts.keys()]
    rows, columns = (len(panels) + 1) // 2, min(len(panels), 2)
    figure = Figure(figsize=(5.5 * columns, 3.4 * rows + 0.3), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.set_prop_cycle(color=[OURS])
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes, parts)
    figure.supxlabel(caption, fontsize="medium")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=130)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.plot", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path, help="JSON files that benchmarks.run wrote")
    parser.add_argument("--out", type=Path, required=True, help="the picture to write: .png, .svg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    args = parser.parse_args(argv)
    try:
        if args.out.exists() and not args.overwrite:
            raise ValueError(f"{args.out} exists. Give another --out, or --overwrite.")
        draw(*read(args.results), args.out)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main()
