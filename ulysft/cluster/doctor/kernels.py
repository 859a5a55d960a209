"""Each attention kernel against plain attention, forward and backward, on this device."""

from collections.abc import Iterator, Sequence

import torch

from ulysft.attention.choice import Verdict, choose, survey
from ulysft.cluster.doctor.findings import Finding
from ulysft.config import Config
from ulysft.pretrained import Pretrained
from ulysft.training.memory import choose_dtype


def check_kernels(config: Config, device: torch.device) -> Iterator[Finding]:
    heads, kv_heads, head_dim = 32, 8, 128  # without a model, those of Llama 3.1 8B
    if config.model.name:
        model = Pretrained.read(config.model)
        heads, kv_heads, head_dim = model.heads, model.kv_heads, model.head_dim
    dtype = choose_dtype(config, device)
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    verdicts = survey(device, dtype, heads=heads, kv_heads=kv_heads, head_dim=head_dim, setting=config.model.attention)
    yield from judge(verdicts, f"in {precision}, with {heads} query and {kv_heads} key/value heads of {head_dim}")


def judge(verdicts: Sequence[Verdict], case: str) -> Iterator[Finding]:
    any_passed = any(verdict.problem is None for verdict in verdicts)
    chosen = choose(verdicts, lambda warning: None) if any_passed else None
    for verdict in verdicts:
        if verdict.problem is None:
            timing = f" It takes {verdict.seconds * 1000:.1f} ms on the trial block." if verdict.seconds else ""
            used = " Runs use it." if verdict.kernel is chosen else ""
            yield Finding("attention", "ok", f"{verdict.title} matches plain attention {case}.{timing}{used}")
        elif any_passed and not verdict.installed:
            yield Finding("attention", "ok", f"{verdict.title} is optional, and {verdict.problem}.")
        else:
            mend = "Reinstall it for this PyTorch and GPU, or update the driver. "
            mend += "Until then runs use another kernel." if any_passed else "Try model.attention=auto too."
            text = f"{verdict.title} fails {case}: {verdict.problem.rstrip('.')}."
            yield Finding("attention", "warn" if any_passed else "fail", text, mend)
