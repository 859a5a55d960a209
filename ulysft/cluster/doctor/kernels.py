"""Each attention kernel against plain attention, forward and backward, on this device."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from ulysft.attention.choice import KernelShapes, Verdict, survey
from ulysft.batch import Segment
from ulysft.cluster.doctor.findings import Finding
from ulysft.config import Config
from ulysft.model.loading import choose_dtype
from ulysft.pretrained import Pretrained


def check_kernels(config: Config, device: torch.device) -> Iterator[Finding]:
    heads, kv_heads, head_dim, windows = 32, 8, 128, Counter[int | None]([None])  # without a model, Llama 3.1 8B's
    if config.model.name:
        model = Pretrained.read(config.model)
        heads, kv_heads, head_dim, windows = model.heads, model.kv_heads, model.head_dim, model.windows
    dtype = choose_dtype(config, device)
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    # One key/value head, on one row: the data is not read here.
    shapes = KernelShapes(heads // kv_heads, 1, head_dim, [Segment(0, config.data.seq_len or 65_536)], windows)
    verdicts = survey(device, dtype, shapes, config.model.attention)
    yield from judge(verdicts, f"in {precision}, with {heads} query and {kv_heads} key/value heads of {head_dim}")


def judge(verdicts: Sequence[Verdict], case: str) -> Iterator[Finding]:
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    chosen = min(passed, key=lambda verdict: verdict.seconds, default=None)
    for verdict in verdicts:
        if verdict.problem is None:
            timing = f" It takes {verdict.seconds * 1000:.1f} ms on one long row." if verdict.seconds else ""
            used = " Runs use it on such rows." if verdict is chosen else ""
            yield Finding("attention", "ok", f"{verdict.title} matches plain attention {case}.{timing}{used}")
        elif passed and not verdict.installed:
            yield Finding("attention", "ok", f"{verdict.title} is optional, and {verdict.problem}.")
        else:
            hint = "Reinstall it for this PyTorch and GPU, or update the driver. "
            hint += "Until then runs use another kernel." if passed else "Try model.attention=auto too."
            text = f"{verdict.title} fails {case}: {verdict.problem.rstrip('.')}."
            yield Finding("attention", "warn" if passed else "fail", text, hint)
