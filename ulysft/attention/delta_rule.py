"""The implementations of `DeltaRule`, and the choice between them."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ulysft.attention.delta_check import check_rule
from ulysft.attention.pieces import Sequences
from ulysft.attention.recurrence import DeltaRule
from ulysft.attention.scan import ScanShape
from ulysft.log import logger

_INSTALL = "pip install 'ulysft[fla]'"


class TorchRule(DeltaRule):
    """Transformers' own. It takes a batch and no `cu_seqlens`, so sequences of equally many chunks go together."""

    title = "the PyTorch delta rule"

    def __init__(self) -> None:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        # Its wrapper would hand the call to flash-linear-attention, even after that has failed its check.
        self._rule = inspect.unwrap(torch_chunk_gated_delta_rule)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        lengths = list(sequences.lengths)
        if v.shape[1] != k.shape[1]:  # Transformers 5.17 leaves this to the caller
            q, k = (one.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for one in (q, k))
        if len(lengths) == 1:
            out, states = self._batch([one[None] for one in (q, k, v, g, beta)], states)
            return out.squeeze(0), states
        alike = defaultdict(list)
        for number, length in enumerate(lengths):
            alike[-(-length // self.chunk)].append(number)
        parts, starts = [one.split(lengths) for one in (q, k, v, g, beta)], states.unbind()
        outs, ends = {}, {}
        for numbers in alike.values():
            # Where g and beta are zero, a token leaves the state as it is.
            padded = [pad_sequence([part[n] for n in numbers], batch_first=True) for part in parts]
            results = self._batch(padded, torch.stack([starts[n] for n in numbers]))
            for number, out, end in zip(numbers, *results, strict=True):
                outs[number], ends[number] = out[: lengths[number]], end
        return torch.cat([outs[n] for n in sorted(outs)]), torch.stack([ends[n] for n in sorted(ends)])

    def _batch(self, inputs: list[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        return self._rule(
            *inputs, chunk_size=self.chunk, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True
        )


class FlaRule(DeltaRule):
    title = "flash-linear-attention"

    def __init__(self) -> None:
        self._rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        # Every call has the same options: each other set would be a kernel that the start-up check never ran.
        out, states = self._rule(
            *(one[None] for one in (q, k, v, g, beta)),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=sequences.starts,
            chunk_indices=sequences.chunks,  # or it reads the lengths back from the device
        )
        return out.squeeze(0), states


@dataclass(frozen=True)
class RuleVerdict:
    title: str
    problem: str | None = None
    rule: DeltaRule | None = None
    installed: bool = True


def survey_rules(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> list[RuleVerdict]:
    """A verdict on each rule that runs on this device, the fastest first."""
    kinds: list[type[DeltaRule]] = [TorchRule] if device.type == "cpu" else [FlaRule, TorchRule]
    return [examine_rule(kind, device, dtype, shape) for kind in kinds]


def choose_rule(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> DeltaRule:
    if device.type == "cuda":
        verdict = examine_rule(FlaRule, device, dtype, shape)
        if verdict.rule is not None:
            return verdict.rule
        logger.warning(f"{verdict.title} cannot be used: {verdict.problem}. Using {TorchRule.title}, which is slow.")
    return TorchRule()


def examine_rule(kind: type[DeltaRule], device: torch.device, dtype: torch.dtype, shape: ScanShape) -> RuleVerdict:
    try:
        rule = kind()
        problem = check_rule(rule, device, dtype, shape)
    except Exception as error:  # a build for another torch or card fails in any way it likes
        if isinstance(error, ModuleNotFoundError):
            return RuleVerdict(kind.title, f"it is not installed ({_INSTALL})", installed=False)
        return RuleVerdict(kind.title, f"{type(error).__name__}: {error}")
    return RuleVerdict(kind.title, problem, None if problem else rule)
