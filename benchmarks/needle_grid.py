"""Times a column of `ulysft needle` against plain Transformers with one prompt for each cell.

    python -m benchmarks.needle_grid

Both have the model loaded in this process, and take turns. The exit status is 1 if any of their cells differ, or if the
median speedup is below the target.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.hardware import refuse_the_cuda_stub
from ulysft import load_config
from ulysft.needle.documents import Document, DocumentBuilder
from ulysft.needle.grid import parse_grid
from ulysft.needle.measurement import loaded_run, open_model
from ulysft.needle.scoring import answer_questions, is_correct, predict_on_ranks
from ulysft.training.run import Run, join_ranks

TARGET_SPEEDUP = 10
Cells = dict[float, bool]  # Whether the answer at each depth is right.


def ask_as_branches(run: Run, builder: DocumentBuilder, length: int) -> Cells:
    """Do what the command does for one length, including building the document."""
    answers = answer_questions(builder.build(length), run.spec.corpus.vocabulary, partial(predict_on_ranks, run))
    return {answer.question.depth: answer.correct for answer in answers}


def ask_one_by_one(model: Any, tokenizer: Any, documents: list[Document]) -> Cells:
    """Generate each answer from its own prompt, which is tokenized already. Only one token follows the value."""
    cells = {}
    for document in documents:
        for question in document.questions:
            prompt = torch.tensor([[*document.shared_ids.tolist(), *question.branch_ids]], device=model.device)
            output = model.generate(prompt, do_sample=False, max_new_tokens=len(question.value_ids) + 1)
            cells[question.depth] = is_correct(tokenizer.decode(output[0, prompt.shape[1] :]), question.needle.value)
    return cells


def time_in_pairs(arms: dict[str, Callable[[], Cells]], pairs: int) -> bool:
    """Run the two arms in the order A B, B A and so on, and print their times. Return whether all went as it should."""
    speedups = []
    all_agree = True
    for pair in range(pairs):
        seconds, cells = {}, {}
        for name in sorted(arms, reverse=pair % 2 == 1):
            started_at = time.perf_counter()
            cells[name] = arms[name]()
            seconds[name] = time.perf_counter() - started_at
        speedups.append(seconds["peer"] / seconds["ours"])
        agreeing = sum(correct == cells["peer"][depth] for depth, correct in cells["ours"].items())
        all_agree &= agreeing == len(cells["peer"])
        print(
            f"Pair {pair + 1}: ulysft {seconds['ours']:.1f} s, Transformers {seconds['peer']:.1f} s, "
            f"{speedups[-1]:.1f}x. {agreeing} of {len(cells['peer'])} cells agree, and "
            f"{sum(cells['peer'].values())} are right.",
            flush=True,
        )
    print(f"Median speedup: {statistics.median(speedups):.1f}x (the target is {TARGET_SPEEDUP}x).")
    return all_agree and statistics.median(speedups) >= TARGET_SPEEDUP


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="(default: %(default)s)")
    parser.add_argument("--length", default="2Ki", help="the document's tokens (default: %(default)s)")
    parser.add_argument("--pairs", type=int, default=3, help="the pairs of timings (default: %(default)s)")
    args = parser.parse_args()
    refuse_the_cuda_stub()
    grid = parse_grid(lengths=args.length, depths="20", kinds="single", repeats=1, seed=0, haystack=None)
    length = grid.lengths[-1]
    config = load_config({"model": {"name": args.model}})

    # This comes first, since Transformers would partition a model that it loads once ZeRO-3 is set up.
    peer_model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    with join_ranks(config) as ranks, open_model(config, length) as model, loaded_run(model, ranks, length) as run:
        peer_model.to(ranks.device, run.setup.dtype)
        print(f"{args.model} at {length:,} tokens, on {ranks.device} with {torch.get_num_threads()} threads.")
        builder = DocumentBuilder(grid, config, run.spec.corpus.vocabulary)
        documents = builder.build(length)
        ours = partial(ask_as_branches, run, builder, length)
        peer = partial(ask_one_by_one, peer_model, tokenizer)

        ours()  # Each arm warms up first, the peer on a single prompt.
        peer([documents[0]._replace(questions=documents[0].questions[:1])])
        return 0 if time_in_pairs({"ours": ours, "peer": partial(peer, documents)}, args.pairs) else 1


if __name__ == "__main__":
    sys.exit(main())
