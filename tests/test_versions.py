"""Unsupported versions get one message, and what is declared is what is imported and tested."""

import ast
import json
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

import ulysft
from tests.support import ranks
from ulysft import versions

TOP = Path(__file__).parents[1]


def pretend(folder, **installed):
    """A folder that, first on the path, makes these the installed versions."""
    for name, version in installed.items():
        (folder / f"{name}-{version}.dist-info").mkdir()
        (folder / f"{name}-{version}.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    return str(folder)


def with_path(folder, argv):
    sys.path.insert(0, folder)
    ranks.command(argv)


@pytest.mark.parametrize(("count", "name"), [(2, "train"), (1, "eval"), (1, "plan"), (1, "prepare")])
def test_unsupported_versions_get_one_message_at_the_start(tmp_path, count, name):
    folder = pretend(tmp_path, torch="2.8.0+cu128", deepspeed="0.21.0")
    said = ranks.Job(count, with_path, folder, [name]).wait().expect(2).stderr
    assert said.count("\n") == 1 and "torch is 2.8.0+cu128, and ulysft needs >=2.9" in said
    assert "deepspeed is 0.21.0" in said and "-m pip install 'deepspeed<0.21," in said


def test_the_doctor_reports_them_and_runs_nothing_that_might_crash(tmp_path):
    argv = ["doctor", "--json", f"output_dir={tmp_path}"]
    ended = ranks.Job(1, with_path, pretend(tmp_path, torch="2.8.0"), argv).wait().expect(1)
    levels = {finding["check"]: finding["level"] for finding in json.loads(ended.stdout)["findings"]}
    assert (levels["versions"], levels["training"]) == ("fail", "warn") and "attention" not in levels


def test_that_is_before_torch_is_imported(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    pretend(tmp_path, torch="2.8.0")
    done = subprocess.run([sys.executable, "-m", "ulysft", "train"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "torch is 2.8.0" in done.stderr


def test_python_programs_get_it_too(tmp_path, monkeypatch):
    train = ulysft.train
    monkeypatch.syspath_prepend(pretend(tmp_path, transformers="5.16.1"))
    with pytest.raises(ulysft.UserError, match=r"transformers is 5\.16\.1"):
        train(ulysft.load_config())


def test_a_vendors_early_build_counts_as_its_release(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(pretend(tmp_path, torch="2.9.0a0+50eac811a6.nv25.9"))
    versions.require_supported()
    pretend(tmp_path, bitsandbytes="0.45.0")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ulysft.UserError, match=r"bitsandbytes is 0\.45\.0"):
        versions.require_supported("qlora")


@pytest.mark.parametrize("extra", ["fp8", "int4"])
def test_fp8_and_int4_need_a_newer_torch_than_the_rest(tmp_path, monkeypatch, extra):
    monkeypatch.syspath_prepend(pretend(tmp_path, torch="2.9.1"))
    versions.require_supported()
    with pytest.raises(ulysft.UserError, match=r"torch is 2\.9\.1, and ulysft needs >=2\.10"):
        versions.require_supported(extra)


def test_the_oldest_environment_has_every_floor():
    pins = dict(re.findall(r"^(\S+)==(\S+)$", (TOP / "constraints-oldest.txt").read_text(), re.MULTILINE))
    wanted = [*versions.requirements(), *versions.requirements("qlora")]
    floors = {one.name: Version(bound.version) for one in wanted for bound in one.specifier if bound.operator == ">="}
    assert floors == {name: Version(version) for name, version in pins.items()}


def test_what_is_imported_is_declared():
    imported = set()
    for file in (TOP / "ulysft").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            names = [one.name for one in node.names] if isinstance(node, ast.Import) else []
            imported |= {
                name.partition(".")[0] for name in ([node.module] if isinstance(node, ast.ImportFrom) else names)
            }
    imported.remove("triton")  # Each GPU build of torch requires the version that suits it, and CPUs need none.
    owners = packages_distributions() | {"torchao": ["torchao"]}  # Only the FP8 tests have it on their path.
    needed = {canonicalize_name(owners[name][0]) for name in imported - sys.stdlib_module_names - {"ulysft"}}
    extras = (None, "wandb", "mlflow", "qlora", "int4", "fp8")
    declared = {one.name for extra in extras for one in versions.requirements(extra)}
    assert needed <= declared and "pyyaml" in needed
