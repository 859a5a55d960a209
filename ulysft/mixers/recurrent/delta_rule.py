"""The implementations of `DeltaRule`, and the choice between them."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ulysft.log import logger
from ulysft.mixers.recurrent.delta_rule_check import check_rule
from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.versions import pip_command, requirements


class TorchRule(DeltaRule):
    """Transformers' own. It takes a batch and no `cu_seqlens`, so sequences of equally many chunks go together."""

    title = "the PyTorch delta rule"

    def __init__(self) -> None:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        # Its wrappers would hand the call to flash-linear-attention, even after that has failed its check.
        self._rule = undecorated(torch_chunk_gated_delta_rule)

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
    return [_examine(kind, device, dtype, shape) for kind in _candidates(device)]


def choose_rule(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> DeltaRule:
    if FlaRule in _candidates(device):
        verdict = _examine(FlaRule, device, dtype, shape)
        if verdict.rule is not None:
            return verdict.rule
        logger.warning(
            f"{verdict.title} cannot be used: {verdict.problem}. "
            f"Using {TorchRule.title}, which is many times slower on a GPU, and takes more memory than planned."
        )
    return TorchRule()


def _candidates(device: torch.device) -> list[type[DeltaRule]]:
    return [FlaRule, TorchRule] if device.type == "cuda" else [TorchRule]


def _examine(kind: type[DeltaRule], device: torch.device, dtype: torch.dtype, shape: ScanShape) -> RuleVerdict:
    install = f"ulysft's extra `fla`: {pip_command(requirements('fla'))}"
    try:
        rule = kind()
        if kind is FlaRule:
            logger.info(f"Checking {kind.title}. On a node's first run it tunes its kernels, which can take minutes.")
        if (problem := check_rule(rule, device, dtype, shape)) is None:
            return RuleVerdict(kind.title, rule=rule)
    except Exception as error:  # a build for another torch or card fails in any way it likes
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return RuleVerdict(kind.title, f"it is not installed (install {install})", installed=False)
        problem = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"
    if kind is FlaRule:
        fix = "it multiplies float32 as TF32; train in bf16" if dtype == torch.float32 else f"it needs {install}"
        problem += f" ({fix})"
    return RuleVerdict(kind.title, problem)


def undecorated(function: Callable) -> Callable:
    if isinstance(function, torch.nn.Module):  # the `kernels` package, where installed, makes a module of it
        held = inspect.getclosurevars(type(function).forward).nonlocals.values()
        function = next(filter(inspect.isfunction, held), function)
    return inspect.unwrap(function)
