"""The two implementations of `DeltaRule`, and the choice between them."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ulysft.log import logger
from ulysft.mixers.check_results import describe_exception
from ulysft.mixers.recurrent.delta_rule_check import check_rule
from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.versions import pip_command, requirements

_MAX_REASON_LENGTH = 300


class TorchRule(DeltaRule):
    """Transformers' own delta rule, in plain PyTorch. It is the rule for CPUs, and the fallback on a GPU.

    It takes a padded batch and no `cu_seqlens`, so sequences with the same number of chunks are batched together.
    """

    title = "the PyTorch delta rule"

    def __init__(self) -> None:
        from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

        # Its decorators would hand the call to flash-linear-attention, even after that has failed its check.
        self._rule = undecorated(torch_chunk_gated_delta_rule)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        lengths = list(sequences.lengths)
        # Transformers 5.17 leaves it to the caller to repeat the key heads for their value heads.
        if v.shape[1] != k.shape[1]:
            values_per_key = v.shape[1] // k.shape[1]
            q, k = (tensor.repeat_interleave(values_per_key, dim=1) for tensor in (q, k))
        if len(lengths) == 1:
            out, states = self._run_batch([tensor[None] for tensor in (q, k, v, g, beta)], states)
            return out.squeeze(0), states

        indexes_by_chunk_count = defaultdict(list)
        for index, length in enumerate(lengths):
            indexes_by_chunk_count[math.ceil(length / self.chunk)].append(index)
        split_inputs = [tensor.split(lengths) for tensor in (q, k, v, g, beta)]
        initial_states = states.unbind()
        outs, last_states = {}, {}
        for indexes in indexes_by_chunk_count.values():
            # Padding is harmless, because a token whose g and beta are zero leaves the state as it is.
            padded = [_padded_batch(parts, indexes) for parts in split_inputs]
            batch_out, batch_states = self._run_batch(padded, torch.stack([initial_states[index] for index in indexes]))
            for index, out, last_state in zip(indexes, batch_out, batch_states, strict=True):
                outs[index] = out[: lengths[index]]
                last_states[index] = last_state
        in_order = range(len(lengths))
        return torch.cat([outs[index] for index in in_order]), torch.stack([last_states[index] for index in in_order])

    def _run_batch(self, inputs: list[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        return self._rule(
            *inputs, chunk_size=self.chunk, initial_state=states, output_final_state=True, use_qk_l2norm_in_kernel=True
        )


def _padded_batch(sequences: tuple[Tensor, ...], indexes: list[int]) -> Tensor:
    """Stack the sequences with these indexes, and pad the shorter ones with zeros."""
    return pad_sequence([sequences[index] for index in indexes], batch_first=True)


class FlaRule(DeltaRule):
    """The Triton kernels of flash-linear-attention, for GPUs."""

    title = "flash-linear-attention"

    def __init__(self) -> None:
        self._rule = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        # Every call has the same options, because any other set would run a kernel that the start-up check never ran.
        out, states = self._rule(
            *(tensor[None] for tensor in (q, k, v, g, beta)),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=sequences.starts,
            chunk_indices=sequences.chunks,  # Without these, it would read the lengths back from the device.
        )
        return out.squeeze(0), states


@dataclass(frozen=True)
class RuleVerdict:
    """The result of checking one delta rule. It has either a `problem` or a `rule`."""

    title: str
    problem: str | None = None  # Why the rule cannot be used, as a clause.
    rule: DeltaRule | None = None
    installed: bool = True


def survey_rules(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> list[RuleVerdict]:
    """Check each rule that is made for this device, and return the verdicts with the fastest rule first."""
    return [_examine(rule_class, device, dtype, shape) for rule_class in _candidates(device)]


def choose_rule(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> DeltaRule:
    """Return flash-linear-attention's rule on a GPU if it passes its check, and otherwise the PyTorch rule."""
    if FlaRule in _candidates(device):
        verdict = _examine(FlaRule, device, dtype, shape)
        if verdict.rule is not None:
            return verdict.rule
        logger.warning(
            f"{verdict.title} cannot be used: {verdict.problem}. The Gated DeltaNet layers will run in plain PyTorch "
            "instead, which is many times slower on a GPU, and needs more memory than the plan estimates."
        )
    return TorchRule()


def _candidates(device: torch.device) -> list[type[DeltaRule]]:
    return [FlaRule, TorchRule] if device.type == "cuda" else [TorchRule]


def _examine(rule_class: type[DeltaRule], device: torch.device, dtype: torch.dtype, shape: ScanShape) -> RuleVerdict:
    """Load one rule and check its results. Any exception becomes the verdict's problem."""
    title = rule_class.title
    install_command = f"`{pip_command(requirements('fla'))}`"
    try:
        rule = rule_class()
        if rule_class is FlaRule:
            logger.info(
                f"Checking {title}. The first time it runs on a node, it tunes its kernels, which can take several "
                "minutes."
            )
        problem = check_rule(rule, device, dtype, shape)
        if problem is None:
            return RuleVerdict(title, rule=rule)
    except Exception as error:  # A build for a different torch or GPU can fail with any exception.
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return RuleVerdict(title, f"it is not installed (to install it, run {install_command})", installed=False)
        problem = describe_exception(error, _MAX_REASON_LENGTH)
    if rule_class is FlaRule:
        if dtype == torch.float32:
            problem += " (it computes float32 products in TF32, so set train.precision=bf16)"
        else:
            problem += f" (to install a supported version, run {install_command})"
    return RuleVerdict(title, problem)


def undecorated(function: Callable) -> Callable:
    """Return the plain Python function beneath the decorators with which Transformers swaps in other kernels."""
    # If the `kernels` package is installed, its decorator makes a module whose `forward` closes over the function.
    if isinstance(function, torch.nn.Module):
        closure_values = inspect.getclosurevars(type(function).forward).nonlocals.values()
        function = next(filter(inspect.isfunction, closure_values), function)
    return inspect.unwrap(function)
