"""The library versions that ulysft supports, which pyproject.toml states, against those that are installed."""

import sys
import tomllib
from collections.abc import Iterable
from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from ulysft.errors import UserError
from ulysft.shipped import shipped


def requirements(extra: str | None = None) -> list[Requirement]:
    """From the file, not from the package's metadata: a checkout's is stale after a pull, or was never installed."""
    project = tomllib.loads(shipped("pyproject.toml").read_text(encoding="utf-8"))["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    return [one for one in map(Requirement, lines) if not one.marker or one.marker.evaluate()]


def installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def release(version: str) -> Version:
    """Without what follows the number: NVIDIA's containers call their torch 2.9 `2.9.0a0+50eac81`."""
    return Version(Version(version).base_version)


def problem(wanted: Requirement) -> str | None:
    version = installed(wanted.name)
    if version is None:
        return f"{wanted.name} is not installed"
    if wanted.specifier and release(version) not in wanted.specifier:
        return f"{wanted.name} is {version}, and ulysft needs {wanted.specifier}"
    return None


def pip_command(wanted: Iterable[Requirement]) -> str:
    return " ".join([sys.executable, "-m pip install", *(f"'{one}'" for one in wanted)])


def unsupported(extra: str | None = None) -> list[Requirement]:
    """Of the main libraries, one that is missing is left to its import, since most commands need only some of them."""
    return [one for one in requirements(extra) if (extra or installed(one.name)) and problem(one)]


def require_supported(extra: str | None = None) -> None:
    """Before they are imported: a wrong version fails late and obscurely, as torch 2.8 does by aborting in free()."""
    if unfit := unsupported(extra):
        torch = " For ROCm or an older driver, add the --index-url that https://pytorch.org gives for it."
        advice = f"Run `{pip_command(unfit)}`.{torch * any(one.name == 'torch' for one in unfit)}"
        raise UserError(f"{'; '.join(str(problem(one)) for one in unfit)}.", advice)
