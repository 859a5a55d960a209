"""Changes what a name means inside one of Transformers' modeling files, for the length of a `with` block."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def globals_of(module: nn.Module) -> dict[str, Any]:
    """Return the global names of the file that defines the module's class."""
    return vars(sys.modules[type(module).__module__])


@contextlib.contextmanager
def rebound_globals(module: nn.Module, **values: Any) -> Iterator[None]:
    """Inside this context, those of these names that the module's file has stand for the given values."""
    namespace = globals_of(module)
    originals = {name: namespace[name] for name in values if name in namespace}
    namespace.update({name: values[name] for name in originals})
    try:
        yield
    finally:
        namespace.update(originals)
