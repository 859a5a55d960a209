"""The base class of every group of settings."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

from ulysft.config import setting_types as types
from ulysft.errors import UserError

# Zero turns these settings off, so `no` and `off` can only mean zero.
_OFF_AT_ZERO = {
    *("r", "dropout", "eval_fraction", "min_lr_ratio", "sft_weight"),
    *("warmup_ratio", "warmup_steps", "weight_decay", "max_grad_norm"),
}


class Section(BaseModel):
    """An immutable group of settings, which refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_boolean_for_number(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean where a number belongs. Pydantic would read `lr: yes` as 1.0."""
        name = str(info.field_name)
        if value is False and name in _OFF_AT_ZERO:
            return value
        annotation = cls.model_fields[name].annotation
        if types.is_or_contains(value, bool) and types.takes_numbers_but_no_boolean(annotation):
            or_null = " or null" if type(None) in types.scalar_types(annotation) else ""
            hint = f"Expected a number{or_null}, got a boolean. Words such as yes, no, on and off are read as booleans."
            raise UserError("The value is a boolean.", hint)
        return value
