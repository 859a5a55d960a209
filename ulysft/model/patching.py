"""The one way in which a module gets a different `forward`. Only instances are changed, and never classes.

`forward/prepare.py` makes all lasting replacements, in a fixed order. Other code replaces a `forward` only for the
length of a `with` block.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import nn

# A module, and the function that is to be its `forward`.
Replacement = tuple[nn.Module, Callable[..., Any]]


def replace_forwards(replacements: Iterable[Replacement]) -> None:
    """Give each module its new `forward` for good. The original stays available as `type(module).forward`."""
    for module, forward in replacements:
        vars(module)["forward"] = forward


@contextlib.contextmanager
def temporary_forwards(replacements: Sequence[Replacement]) -> Iterator[None]:
    """Give each module its new `forward` inside this context, and then put back the one that it had."""
    previous = [(module, vars(module).get("forward")) for module, _ in replacements]
    replace_forwards(replacements)
    try:
        yield
    finally:
        for module, forward in previous:
            if forward is None:
                vars(module).pop("forward", None)
            else:
                vars(module)["forward"] = forward


def has_replaced_forward(module: nn.Module) -> bool:
    """Whether the module runs a `forward` other than that of its class."""
    return "forward" in vars(module)
