"""Puts the results of the attention kernels' checks into words, for `ulysft doctor`."""

from collections.abc import Iterator, Sequence

from ulysft.mixers.attention.kernel_choice import KernelVerdict
from ulysft.mixers.base import KernelReport


def report_on_verdicts(verdicts: Sequence[KernelVerdict], case: str) -> Iterator[KernelReport]:
    """Yield a report for each verdict. A wrong kernel is a failure only if no other one is right.

    `case` lists the precision and the sizes that were checked, and is shown in parentheses.
    """
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    fastest = min(passed, key=lambda verdict: verdict.seconds, default=None)
    for verdict in verdicts:
        if verdict.problem is None:
            timing = (
                f" A forward and backward pass over one long row takes {verdict.seconds * 1000:.1f} ms."
                if verdict.seconds
                else ""
            )
            usage = " Training uses this kernel for long rows." if verdict is fastest else ""
            yield KernelReport("ok", f"{verdict.title} matches the reference implementation ({case}).{timing}{usage}")
        elif passed and not verdict.installed:
            yield KernelReport("ok", f"{verdict.title} is optional, and {verdict.problem}.")
        else:
            text = f"{verdict.title} cannot be used ({case}): {verdict.problem.rstrip('.')}."
            hint = "Install a build of this kernel that matches your PyTorch and GPU, or update the GPU driver. "
            if passed:
                hint += "Until then, training uses a different kernel."
            else:
                hint += "If you have set model.attention, also try model.attention=auto."
            yield KernelReport("warn" if passed else "fail", text, hint)
