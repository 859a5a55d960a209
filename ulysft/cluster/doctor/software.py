"""Checks the installed libraries, the compiler and the compiled optimizer."""

import platform
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

from packaging.requirements import Requirement

from ulysft import __version__
from ulysft.cluster.doctor.findings import Finding
from ulysft.runtime import environment
from ulysft.versions import installed_version, pip_command, requirement_problem, requirements
from ulysft.zero import cpu_adam

_REPORTED_PACKAGES = (
    *("torch", "deepspeed", "transformers", "peft", "accelerate", "datasets", "bitsandbytes"),
    *("flash-attn", "flash-attn-3", "flash-attn-4", "kernels"),
)
# With an odd number of weights, CPU Adam takes both its vectorized loop and the scalar one for the tail.
_ADAM_TEST_SIZE = 4099
_ADAM_TEST_STEPS = 3
_ADAM_TOLERANCE = 1e-5


def installed_versions() -> dict[str, str]:
    """Return the versions of ulysft, of Python and of those libraries that matter and are installed."""
    by_name = {"ulysft": __version__, "Python": platform.python_version()}
    for package in _REPORTED_PACKAGES:
        version = installed_version(package)
        if version:
            by_name[package] = version
    return by_name


def check_versions(required: Iterable[Requirement] | None = None) -> Iterator[Finding]:
    """List the versions, and report each requirement that is not met. By default these are ulysft's own."""
    listed = ", ".join(f"{name} {version}" for name, version in installed_versions().items())
    yield Finding("versions", "ok", f"{listed}.")
    for requirement in requirements() if required is None else required:
        text = requirement_problem(requirement)
        if text:
            yield Finding("versions", "fail", f"{text}.", f"Run `{pip_command([requirement])}`.")


def compare_versions(versions_by_node: Mapping[str, Mapping[str, str]]) -> Iterator[Finding]:
    """Report each package of which the nodes have different versions, with one node for each version."""
    packages = dict.fromkeys(chain.from_iterable(versions_by_node.values()))
    for package in packages:
        first_node_by_version: dict[str, str] = {}
        for node, node_versions in versions_by_node.items():
            first_node_by_version.setdefault(node_versions.get(package, "not installed"), node)
        if len(first_node_by_version) > 1:
            listed = ", ".join(f"{version} on {node}" for version, node in first_node_by_version.items())
            hint = "Run every node from the same Python environment on a shared disk, or from the same container image."
            yield Finding("versions", "fail", f"The nodes have different versions of {package}: {listed}.", hint)


def check_caches(original_caches: Mapping[str, Path]) -> Iterator[Finding]:
    """Check that the compile caches can hold code. `original_caches` has their places before any was moved."""
    caches = environment.compile_caches()
    descriptions = []
    for variable, folder in caches.items():
        moved = "" if folder == original_caches[variable] else f" (moved from {original_caches[variable]})"
        descriptions.append(f"{variable} is {folder}{moved}")
    text = f"Compiled code is cached in these folders: {'; '.join(descriptions)}."
    unsuitable = [variable for variable, folder in caches.items() if not environment.can_hold_code(folder)]
    if unsuitable:
        text += (
            " At least one of them is on a shared, read-only or noexec disk, and no local disk was found to use "
            "instead."
        )
        hint = f"Set {' and '.join(unsuitable)} to a folder on the node's local disk."
        yield Finding("compile caches", "warn", text, hint)
    else:
        yield Finding("compile caches", "ok", text)


def check_compiler() -> Iterator[Finding]:
    """Check for the tools that build CPU Adam, unless it is built already."""
    if cpu_adam.cpu_adam_is_prebuilt():
        yield Finding(
            "compiler",
            "ok",
            "No compiler is needed, because DeepSpeed was installed with its CPU Adam optimizer prebuilt.",
        )
        return
    compiler = cpu_adam.require_build_tools()
    result = subprocess.run([compiler, "--version"], capture_output=True, text=True, errors="replace", timeout=60)
    version = result.stdout.splitlines()[0] if result.stdout else "unknown version"
    yield Finding("compiler", "ok", f"The C++ compiler is {compiler}: {version}.")


def check_cpu_adam() -> Iterator[Finding]:
    """Build DeepSpeed's CPU Adam as a run would, and compare its steps with PyTorch's."""
    if not cpu_adam.cpu_adam_is_prebuilt():
        folder = cpu_adam.build_folder()
        removed_stale_lock = cpu_adam.wait_for_build_lock(folder)
        if removed_stale_lock:
            text = f"Removed the build lock {folder / 'lock'}, which a killed job had left behind."
            yield Finding(
                "cpu_adam", "warn", text, "No action is needed. Training also removes a stale lock by itself."
            )
    cpu_adam.build_cpu_adam()

    error = _cpu_adam_error()
    if error < _ADAM_TOLERANCE:
        text = (
            f"DeepSpeed's CPU Adam optimizer loads, and matches PyTorch's AdamW to within {error:.0e} after three "
            "steps."
        )
        yield Finding("cpu_adam", "ok", text)
    else:
        hint = (
            f"Delete {environment.compile_caches()['TORCH_EXTENSIONS_DIR']}, so that the optimizer is rebuilt for "
            "this CPU."
        )
        text = f"DeepSpeed's CPU Adam optimizer differs from PyTorch's AdamW by {error:.1e} after three steps."
        yield Finding("cpu_adam", "fail", text, hint)


def _cpu_adam_error() -> float:
    """Return the largest difference between the weights after the same steps of CPU Adam and of PyTorch's AdamW."""
    import torch
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    generator = torch.Generator().manual_seed(0)
    initial_weights, *gradients = torch.randn(1 + _ADAM_TEST_STEPS, _ADAM_TEST_SIZE, generator=generator)

    def weights_after_steps(optimizer_class: type) -> torch.Tensor:
        weights = torch.nn.Parameter(initial_weights.clone())
        optimizer = optimizer_class([weights], lr=0.01, weight_decay=0.1)
        for gradient in gradients:
            weights.grad = gradient.clone()
            optimizer.step()
        return weights.detach()

    difference = weights_after_steps(DeepSpeedCPUAdam) - weights_after_steps(torch.optim.AdamW)
    return difference.abs().max().item()
