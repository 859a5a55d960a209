"""Plot exact match by document length, before and after training, from the results of `ulysft generate` or `eval`.

python examples/plot_eval.py before.jsonl after.jsonl --out exact-match.png
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

Key = tuple[str, int]  # an example's source and part


class Score(NamedTuple):
    tokens: int
    exact_match: bool


class Band(NamedTuple):
    """The examples with more than `longest / 2` tokens, and at most `longest`."""

    longest: int
    examples: int
    before: float
    after: float

    @property
    def label(self) -> str:
        return f"{self.longest // 2 + 1:,}-{self.longest:,}"


def read(path: Path) -> dict[Key, Score]:
    scores = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            scores[row["source"], row["part"]] = Score(int(row["tokens"]), bool(row["exact_match"]))
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{path}:{number} is not JSON with source, part, tokens and exact_match. "
                "Pass the results file that `ulysft generate` or `eval` writes."
            ) from None
    if not scores:
        raise ValueError(f"{path} is empty. Pass the results file that `ulysft generate` or `eval` writes.")
    return scores


def bands(before: dict[Key, Score], after: dict[Key, Score]) -> list[Band]:
    if odd := before.keys() ^ after.keys():
        raise ValueError(f"Only one file has a result for {min(odd)[0]}. Evaluate both models on the same data.eval.")
    members = defaultdict(list)
    for key, score in before.items():
        members[1 << (score.tokens - 1).bit_length()].append(key)
    return [
        Band(longest, len(keys), *(sum(run[key].exact_match for key in keys) / len(keys) for run in (before, after)))
        for longest, keys in sorted(members.items())
    ]


def draw(table: list[Band], title: str, out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6.5, 1.2 * len(table)), 3.8), layout="constrained")
    axes = figure.subplots()
    for name, shift, color in (("before", -0.2, "#9aa5b1"), ("after", 0.2, "#1f6feb")):
        shares = [100 * getattr(band, name) for band in table]
        bars = axes.bar([index + shift for index in range(len(table))], shares, 0.38, color=color, label=name)
        axes.bar_label(bars, fmt="%.0f%%", padding=2)
    axes.set_xticks(range(len(table)), [f"{band.label}\n{band.examples:,} questions" for band in table])
    axes.set(title=title, xlabel="tokens in the example", ylabel="exact match (%)", ylim=(0, 108))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=150)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", type=Path, help="per-example results of the model before training")
    parser.add_argument("after", type=Path, help="per-example results of the model after training")
    parser.add_argument("--out", type=Path, required=True, help="the picture to write: .png, .svg or .pdf")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    parser.add_argument(
        "--title",
        default="Held-out exact match, before and after training",
        help="the plot's title (default: %(default)s)",
    )
    args = parser.parse_args(argv)
    try:
        if args.out.exists() and not args.overwrite:
            raise ValueError(f"{args.out} already exists. Pass --overwrite to replace it.")
        table = bands(read(args.before), read(args.after))
        draw(table, args.title, args.out)
    except ModuleNotFoundError as error:
        parser.exit(2, f"{parser.prog}: {error}. Run `pip install matplotlib`.\n")
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    print(f"{'tokens':>16} {'questions':>10} {'before':>8} {'after':>8}")
    for band in table:
        print(f"{band.label:>16} {band.examples:>10,} {band.before:>8.1%} {band.after:>8.1%}")
    print(f"Wrote {args.out}.")


if __name__ == "__main__":
    main()
