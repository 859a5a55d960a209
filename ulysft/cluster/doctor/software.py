"""The installed libraries, the compiler and the compiled optimizer."""

import platform
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import Requirement

from ulysft import __version__
from ulysft.cluster.doctor.findings import Finding
from ulysft.runtime import environment
from ulysft.versions import installed, pip_command, problem, requirements
from ulysft.zero import cpu_adam

_SHOWN: tuple[str, ...] = ("torch", "deepspeed", "transformers", "peft", "accelerate", "datasets", "bitsandbytes")
_SHOWN += ("flash-attn", "flash-attn-3", "flash-attn-4", "kernels")


def versions() -> dict[str, str]:
    found = {name: installed(name) for name in _SHOWN}
    own = {"ulysft": __version__, "Python": platform.python_version()}
    return own | {name: version for name, version in found.items() if version}


def check_versions(wanted: Iterable[Requirement] | None = None) -> Iterator[Finding]:
    yield Finding("versions", "ok", ", ".join(f"{name} {version}" for name, version in versions().items()) + ".")
    for one in requirements() if wanted is None else wanted:
        if text := problem(one):
            yield Finding("versions", "fail", f"{text}.", pip_command([one]))


def compare_versions(nodes: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    for name in dict.fromkeys(name for own in nodes.values() for name in own):
        seen: dict[str, str] = {}
        for node, own in nodes.items():
            seen.setdefault(own.get(name, "none"), node)
        if len(seen) > 1:
            text = f"The nodes differ in {name}: {', '.join(f'{version} on {node}' for version, node in seen.items())}."
            yield Finding("versions", "fail", text, "Use one environment on a shared disk, or one container image.")


def check_caches(before: Mapping[str, Path]) -> Iterator[Finding]:
    """`before` is where the caches were until `prepare_environment` had its say."""
    now = environment.compile_caches()
    places = [
        f"{variable} is {folder}" + ("" if folder == before[variable] else f" (moved from {before[variable]})")
        for variable, folder in now.items()
    ]
    if unfit := [variable for variable, folder in now.items() if not environment.can_hold_code(folder)]:
        text = f"{'; '.join(places)}. That is a shared, read-only or noexec disk, and no better one was found."
        yield Finding("compile caches", "warn", text, f"Set {' and '.join(unfit)} to a folder on the node's own disk.")
    else:
        yield Finding("compile caches", "ok", "; ".join(places) + ".")


def check_compiler() -> Iterator[Finding]:
    if cpu_adam.cpu_adam_is_prebuilt():
        yield Finding("compiler", "ok", "None is needed: cpu_adam was built when DeepSpeed was installed.")
        return
    compiler = cpu_adam.require_build_tools()
    answer = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace", timeout=60)
    yield Finding("compiler", "ok", f"{compiler}: {(answer.stdout.splitlines() or ['unknown version'])[0]}.")


def check_cpu_adam() -> Iterator[Finding]:
    """Build it as a run would, then compare its steps with PyTorch's."""
    import torch

    if not cpu_adam.cpu_adam_is_prebuilt() and cpu_adam.wait_for_build_lock(folder := cpu_adam.build_folder()):
        text = f"Removed the build lock that a killed job left: {folder / 'lock'}."
        yield Finding("cpu_adam", "warn", text, "Nothing more: it is gone now, and a run removes one too.")
    cpu_adam.build_cpu_adam()

    from deepspeed.ops.adam import DeepSpeedCPUAdam

    # An odd size takes both the vectorized loop and the scalar one for its tail.
    start, *gradients = torch.randn(4, 4099, generator=torch.Generator().manual_seed(0))
    ends = []
    for kind in (DeepSpeedCPUAdam, torch.optim.AdamW):
        weights = torch.nn.Parameter(start.clone())
        optimizer = kind([weights], lr=0.01, weight_decay=0.1)
        for gradient in gradients:
            weights.grad = gradient.clone()
            optimizer.step()
        ends.append(weights.detach())
    gap = (ends[0] - ends[1]).abs().max().item()
    if gap < 1e-5:
        yield Finding("cpu_adam", "ok", f"Loads, and three steps are within {gap:.0e} of PyTorch's AdamW.")
    else:
        hint = f"Delete {environment.compile_caches()['TORCH_EXTENSIONS_DIR']}, and it is built again for this CPU."
        yield Finding("cpu_adam", "fail", f"Three steps end {gap:.1e} away from PyTorch's AdamW.", hint)
