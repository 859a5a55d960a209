"""Decides which keys of a full model's export are copied from the base, which are rewritten, and which are new."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ulysft.errors import UserError
from ulysft.model.hf.state_dict_adapter import StateDictAdapter, WeightGroup, keys_of
from ulysft.model.skeleton import skeleton

_SCORE_HEAD = "score.weight"


@dataclass
class KeyPlan:
    """Where each tensor of an exported full model comes from."""

    unchanged_keys: list[str] = field(default_factory=list)  # These are copied from the base.
    changed_groups: list[WeightGroup] = field(default_factory=list)  # These hold a trained parameter.
    # The names that the base has no key for. Each maps to a name that it is tied to if the base has one, or else to the
    # trained parameter.
    added_names: dict[str, str] = field(default_factory=dict)
    # Each name of a trained parameter that stays tied, mapped to the name under which it was trained.
    trained_as: dict[str, str] = field(default_factory=dict)
    unties_embeddings: bool = False


def plan_keys(
    config: Any, state_dict_adapter: StateDictAdapter, trained_names: Collection[str], *, trains_copies: bool = False
) -> KeyPlan:
    """Plan the export of a model whose parameters `trained_names` have changed, or raise a `UserError` if none can be.

    With `trains_copies`, a tied parameter was trained apart from its twin, as PEFT trains `modules_to_save`.
    """
    plan = KeyPlan()
    _resolve_ties(plan, state_dict_adapter, trained_names, trains_copies)
    _check_model_has(state_dict_adapter.model, trained_names)

    changed_names = {*trained_names, *plan.trained_as}
    plan.changed_groups = [group for group in state_dict_adapter.groups if changed_names & group.shapes.keys()]
    for group in plan.changed_groups:
        state_dict_adapter.check_reversible(group)

    replaced_keys = keys_of(plan.changed_groups)
    if _SCORE_HEAD in trained_names:
        with_lm_head = StateDictAdapter(meta_model(config), state_dict_adapter.entries)
        lm_head_keys = keys_of(with_lm_head.groups) - keys_of(state_dict_adapter.groups)
        replaced_keys |= lm_head_keys
    plan.unchanged_keys = [key for key in state_dict_adapter.entries if key not in replaced_keys]
    return plan


def meta_model(config: Any, trained_names: Collection[str] = ()) -> Any:
    """Build the model on the meta device, with a score head if the run trained one."""
    return skeleton(config, torch.float32, "score" if _SCORE_HEAD in trained_names else "lm_head")


def names_by_parameter(model: Any) -> list[list[str]]:
    """Return the names of each parameter. A tied parameter has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return list(names.values())


def _resolve_ties(
    plan: KeyPlan, state_dict_adapter: StateDictAdapter, trained_names: Collection[str], trains_copies: bool
) -> None:
    """Record in `plan`, for each trained parameter, whether its names stay tied or each needs a key of its own."""
    stored_names = {name for group in state_dict_adapter.groups for name in group.shapes}
    for names in names_by_parameter(state_dict_adapter.model):
        trained = [name for name in names if name in trained_names]
        stored = [name for name in names if name in stored_names]
        if not trained:
            continue
        if not stored and trained != [_SCORE_HEAD]:
            problem = f"The pretrained model's files have no tensor for the trained parameter {trained[0]}."
            raise UserError(problem, "Check that the model's config.json matches its weight files.")

        if stored and len(trained) == 1 and not trains_copies:
            plan.trained_as |= dict.fromkeys(names, trained[0])
            continue
        if len(names) > 1:
            plan.unties_embeddings = True
        source_name = stored[0] if stored else trained[0]
        plan.added_names |= {name: source_name for name in names if name not in stored_names}


def _check_model_has(model: Any, trained_names: Collection[str]) -> None:
    model_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    if unknown_names := set(trained_names) - model_names:
        problem = f"The run trained {min(unknown_names)}, but {type(model).__name__} has no such weight."
        raise UserError(problem, "Export with the versions of Transformers and PEFT that the run used.")
