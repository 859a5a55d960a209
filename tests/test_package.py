"""What holds for the package as a whole. Its import rules are import-linter's contracts, in pyproject.toml."""

import re
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

from ulysft.mixers.registry import MIXER_CLASSES
from ulysft.tasks import BUILT_IN_TASKS

TOP = Path(__file__).parents[1]
SOURCES = {path.relative_to(TOP).as_posix(): path.read_text() for path in (TOP / "ulysft").rglob("*.py")}


def lines_that_match(pattern, *allowed):
    return [
        f"{name}:{number}: {line.strip()}"
        for name, source in SOURCES.items()
        if not name.removeprefix("ulysft/").startswith(allowed)
        for number, line in enumerate(source.splitlines(), 1)
        if re.search(pattern, line)
    ]


# Every way to name a task, in code, messages or comments. A reward model or a reward function is not the task.
NAMES_A_TASK = (
    r"(?i)(?<![a-z])(sft|dpo|grpo|distill|pretrain|classify|reward(?![ \w-]*models?\b|[ _-]function))(?![a-z])"
    r"|pretraining|distillation"
)
NAMES_A_KIND_OF_MIXER = (
    r"\b(Attention|Scan|Selection|Sparse|Compressed|Ngram)(Mixer|Shape|Plan)\b"
    r"|mixers\.(attention|recurrent|sparse|ngrams)\b"
)


def test_only_the_tasks_the_settings_and_the_record_formats_name_a_task():
    assert all(re.search(NAMES_A_TASK, f"config.{name}.x, task={name}") for name in BUILT_IN_TASKS)
    # The last two have other trainers' names for our settings.
    schema = ("config/schema.py", "config/data_settings.py", "config/task_settings.py", "config/section.py")
    schema += ("config/trainer_names.py", "recipes/")
    assert lines_that_match(NAMES_A_TASK, "tasks/", "data/formats/", *schema) == []


def test_only_the_mixers_name_a_kind_of_mixer():
    assert all(re.search(NAMES_A_KIND_OF_MIXER, mixer.__name__) for mixer in MIXER_CLASSES)
    assert lines_that_match(NAMES_A_KIND_OF_MIXER, "mixers/") == []


def test_only_one_module_replaces_a_forward_method():
    assert {line.partition(":")[0] for line in lines_that_match(r"""(\.forward|\["forward"\]) = """)} == {
        "ulysft/model/patching.py"
    }


def test_no_folder_has_more_than_15_modules():
    counts = Counter(Path(name).parent.as_posix() for name in SOURCES if not Path(name).name.startswith("__"))
    # The folder of the commands has a module for each, and the help lists them all on one screen.
    assert {folder: count for folder, count in counts.items() if count > 15 and folder != "ulysft/cli"} == {}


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


def test_contributing_has_every_package_in_its_tree_and_names_only_files_that_exist():
    page = (TOP / "CONTRIBUTING.md").read_text()
    packages = [path.parent.name for path in (TOP / "ulysft").glob("*/__init__.py")]
    assert [name for name in packages if f"\n  {name}/" not in page] == []
    files = [*SOURCES, *(path.relative_to(TOP).as_posix() for path in (TOP / "tests").rglob("*.py"))]
    named = re.findall(r"[\w/]+\.py\b", page)
    assert (
        len(named) > 30 and [name for name in named if not any(f"/{file}".endswith(f"/{name}") for file in files)] == []
    )
