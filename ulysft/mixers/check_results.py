"""Describes why a kernel has failed its start-up check, as a clause for a warning or for `ulysft doctor`."""

from collections.abc import Sequence

from torch import Tensor


def describe_first_error(
    names: Sequence[str], actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float
) -> str | None:
    """Describe the first result whose relative error is above `tolerance`, or return None if there is none.

    The `expected` results are in float64, on the host.
    """
    for name, actual_result, expected_result in zip(names, actual, expected, strict=True):
        error = float((actual_result.cpu().double() - expected_result).norm() / expected_result.norm())
        if not error <= tolerance:  # Written this way, an error of NaN fails too.
            return f"its {name} has a relative error of {error:.1e}"
    return None


def describe_exception(error: Exception, max_length: int) -> str:
    """Return an exception's type and the beginning of its first line. A compiler's message can fill pages."""
    lines = str(error).strip().splitlines()
    first_line = lines[0] if lines else ""
    return f"{type(error).__name__}: {first_line[:max_length]}"
