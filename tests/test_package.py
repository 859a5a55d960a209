"""What holds for the package as a whole. Its import rules are import-linter's contracts, in pyproject.toml."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from ulysft.tasks import BUILT_IN_TASKS

TOP = Path(__file__).parents[1]
SOURCES = {path.relative_to(TOP).as_posix(): path.read_text() for path in (TOP / "ulysft").rglob("*.py")}


def test_only_the_tasks_know_which_task_is_running():
    naming = {
        name
        for name, source in SOURCES.items()
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Constant) and node.value in BUILT_IN_TASKS
    }
    assert naming == {
        "ulysft/tasks/registry.py",
        "ulysft/tasks/dpo.py",
        "ulysft/config/schema.py",
    }


def test_settings_load_without_torch():
    program = "import sys, ulysft; ulysft.load_config(None, ['task=reward']); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_each_file_that_a_message_names_is_in_the_wheel():
    wheel = tomllib.loads((TOP / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    calls = (
        call for source in SOURCES.values() for call in re.findall(r"\bshipped\(((?:['\"][\w.]+['\"](?:, )?)+)", source)
    )
    named = [Path(*re.findall(r"[\w.]+", call)) for call in calls]
    assert any(path.parts[0] == "docs" for path in named)
    assert [path for path in named if path.parts[0] not in wheel["force-include"] or not (TOP / path).exists()] == []
    assert [name for name, source in SOURCES.items() if re.search(r"[Ss]ee docs/", source)] == []  # needs a checkout
