"""Compares the installed libraries with the versions that pyproject.toml says ulysft supports."""

import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from ulysft.errors import UserError
from ulysft.shipped import shipped


def requirements(extra: str | None = None) -> list[Requirement]:
    """Return the requirements that apply on this platform: the main ones, or those of an extra such as "qlora".

    They are read from pyproject.toml and not from the package's metadata, since a checkout's metadata is stale after a
    pull, or was never installed.
    """
    project = tomllib.loads(shipped("pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    declared = [Requirement(line) for line in lines]
    return [requirement for requirement in declared if not requirement.marker or requirement.marker.evaluate()]


def installed_version(name: str) -> str | None:
    """Return a package's installed version, without importing it. Returns None if it is not installed."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release_version(version: str) -> Version:
    """Return a version without its pre-release and local parts. NVIDIA calls its torch 2.9 `2.9.0a0+50eac81`."""
    return Version(Version(version).base_version)


def requirement_problem(requirement: Requirement) -> str | None:
    """Return a clause that says how a requirement is not met, or None if it is met."""
    version = installed_version(requirement.name)
    if version is None:
        return f"{requirement.name} is not installed"
    if requirement.specifier and release_version(version) not in requirement.specifier:
        return f"{requirement.name} is {version}, and ulysft needs {requirement.specifier}"
    return None


def pip_command(to_install: Iterable[Requirement]) -> str:
    """Return the shell command that installs the requirements for this interpreter."""
    arguments = [f"'{requirement}'" for requirement in to_install]
    return " ".join([sys.executable, "-m pip install", *arguments])


def unmet_requirements(extra: str | None = None) -> list[Requirement]:
    """Return the requirements that are not met: the main ones, or those of an extra.

    A main library that is missing does not count, since most commands need only some of them. It fails on import.
    """
    unmet = [requirement for requirement in requirements(extra) if requirement_problem(requirement)]
    if extra:
        return unmet
    return [requirement for requirement in unmet if installed_version(requirement.name)]


def require_supported(extra: str | None = None) -> None:
    """Raise `UserError` if a library's version is not supported.

    Call this before importing them. A wrong version fails late and obscurely, as torch 2.8 does by aborting in free().
    """
    unmet = unmet_requirements(extra)
    if not unmet:
        return
    problems = [str(requirement_problem(requirement)) for requirement in unmet]
    hint = f"Run `{pip_command(unmet)}`."
    if any(requirement.name == "torch" for requirement in unmet):
        hint += " For ROCm or an older CUDA driver, add the matching --index-url from https://pytorch.org."
    raise UserError(f"{'; '.join(problems)}.", hint)
