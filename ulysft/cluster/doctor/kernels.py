"""Each attention kernel against plain attention, forward and backward, on this device."""

from collections.abc import Iterator, Sequence

import torch

from ulysft.batch import Segment
from ulysft.cluster.doctor.findings import Finding
from ulysft.config import Config
from ulysft.mixers.attention.kernel_choice import KernelShapes, Verdict, survey
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.mixers.recurrent.delta_rule import survey_rules
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.model.hf.loading import choose_dtype, model_spec_of
from ulysft.pretrained.model_config import Pretrained

_LLAMA_8B = AttentionShape(32, 8, 128, 128, None)


def check_kernels(config: Config, device: torch.device) -> Iterator[Finding]:
    dtype = choose_dtype(config, device)
    precision = "bf16" if dtype == torch.bfloat16 else "fp32"
    row = [Segment(0, config.data.seq_len or 65_536)]  # the data is not read here
    has_model = config.model.name or config.model.adapter
    for one in model_spec_of(config, Pretrained.read(config.model)).mixers if has_model else [_LLAMA_8B]:
        if isinstance(one, ScanShape):
            yield from _judge_rules(device, dtype, one)
            continue
        shapes = KernelShapes(one.heads // one.kv_heads, 1, one.dim, row, one.window)
        case = f"in {precision}, with {one.heads} query and {one.kv_heads} key/value heads of {one.dim}"
        case += f" and a window of {one.window:,}" if one.window else ""
        yield from judge(survey(device, dtype, shapes, config.model.attention), case)


def _judge_rules(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> Iterator[Finding]:
    for verdict in survey_rules(device, dtype, shape):
        if verdict.problem is None:
            yield Finding("attention", "ok", f"Gated DeltaNet by {verdict.title} matches the rule's definition.")
        else:
            text = f"Gated DeltaNet by {verdict.title} cannot be used: {verdict.problem.rstrip('.')}."
            yield Finding("attention", "warn", text, "Install it for this PyTorch and GPU. Until then runs are slow.")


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
