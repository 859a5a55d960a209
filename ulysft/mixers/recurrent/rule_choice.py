"""Chooses between the two implementations of `Rule`."""

from dataclasses import dataclass

import torch

from ulysft.log import logger
from ulysft.mixers.check_results import describe_exception
from ulysft.mixers.recurrent.fla_rule import FlaRule
from ulysft.mixers.recurrent.rule_check import check_rule
from ulysft.mixers.recurrent.shape import Rule, ScanShape
from ulysft.mixers.recurrent.torch_rule import TorchRule
from ulysft.versions import pip_command, requirements

_MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class RuleVerdict:
    """The result of checking one rule. It has either a `problem` or a `rule`."""

    title: str
    problem: str | None = None  # Why the rule cannot be used, as a clause.
    rule: Rule | None = None
    installed: bool = True


def survey_rules(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> list[RuleVerdict]:
    """Check each rule that is made for this device, and return the verdicts with the fastest rule first."""
    return [_examine(rule_class, device, dtype, shape) for rule_class in _candidates(device)]


def choose_rule(device: torch.device, dtype: torch.dtype, shape: ScanShape) -> Rule:
    """Return flash-linear-attention's rule on a GPU if it passes its check, and otherwise the PyTorch rule."""
    if FlaRule in _candidates(device):
        verdict = _examine(FlaRule, device, dtype, shape)
        if verdict.rule is not None:
            return verdict.rule
        logger.warning(
            f"{verdict.title} cannot be used: {verdict.problem}. The {shape.kind.title} layers will run in plain "
            "PyTorch instead, which is many times slower on a GPU, and needs more memory than the plan estimates."
        )
    return TorchRule()


def _candidates(device: torch.device) -> list[type[Rule]]:
    return [FlaRule, TorchRule] if device.type == "cuda" else [TorchRule]


def _examine(rule_class: type[Rule], device: torch.device, dtype: torch.dtype, shape: ScanShape) -> RuleVerdict:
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
