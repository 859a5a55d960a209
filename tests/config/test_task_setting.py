"""The `task` setting with a user's own class, and the columns that such a class declares."""

import re
import sys

import pytest

from ulysft import UserError, load_config
from ulysft.config import to_yaml
from ulysft.tasks import BUILT_IN_TASKS, Column, Task

SOURCE = """
from ulysft.tasks import Task

class MyTask(Task):
    def loss(self, head, batch):
        return head.cross_entropy()
"""


class Weighted(Task):
    columns = (Column("weight"), Column("advantage", per="token"))

    def loss(self, head, batch):
        return head.cross_entropy()


class Preference(BUILT_IN_TASKS["dpo"]):
    class Nested(Weighted):
        pass


@pytest.fixture(autouse=True)
def restore_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_own_task", None)


@pytest.mark.parametrize("name", ["my_own_task:MyTask", "my_own_task.py:MyTask", "[a] #1/my_own_task.py:MyTask"])
def test_a_class_is_named_as_text_on_the_command_line(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    file = tmp_path / name.rpartition("my_own_task")[0] / "my_own_task.py"
    file.parent.mkdir(exist_ok=True)
    file.write_text(SOURCE)
    config = load_config(None, [f"task={name}"])
    assert config.task == name and type(config.get_task()).__name__ == "MyTask"


def test_a_class_from_python_is_saved_under_its_name(tmp_path):
    config = load_config({"task": Weighted})
    assert config.task == f"{__name__}:Weighted" == load_config().with_(task=Weighted).task
    (tmp_path / "run.yaml").write_text(to_yaml(config))
    assert type(load_config(tmp_path / "run.yaml").get_task()) is Weighted


def test_a_built_in_class_keeps_its_short_name():
    assert load_config({"task": BUILT_IN_TASKS["reward"]}).task == "reward"


def test_what_cannot_be_loaded_again_as_a_task_is_refused():
    class Local(Weighted):
        pass

    for task, message in [
        (Local, "cannot be imported by its name"),
        (Preference.Nested, "cannot be imported by its name"),
        (type("Weighted", (Weighted,), {"__module__": __name__}), "cannot be imported by its name"),
        (Weighted(), "Pass the class itself"),
        (dict, "subclass of ulysft.Task"),
    ]:
        with pytest.raises(UserError, match=message):
            load_config({"task": task})


def test_a_column_of_the_task_can_be_renamed():
    assert load_config({"task": Weighted}, ["data.columns.weight=007"]).data.columns == {"weight": "007"}
    with pytest.raises(UserError, match="Did you mean advantage"):
        load_config({"task": Weighted, "data.columns.advantages": "a"})
    with pytest.raises(UserError, match=r"data\.columns\.weight is not a field that ulysft reads"):
        load_config({"data.columns.weight": "quality"})


def test_a_column_mapped_the_wrong_way_round_gets_the_right_way():
    with pytest.raises(UserError, match=r"data\.columns\.context=passage"):
        load_config({"data.columns.passage": "context"})


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([Column("labels")], "has the name of a field that ulysft reads itself"),
        ([Column("weight", per="row")], "has per='row'"),
        ([Column("weight"), Column("weight", per="token")], "is declared twice"),
        (["weight"], "Expected a list of ulysft.Column"),
        (Column("weight"), "Expected a list of ulysft.Column"),
    ],
)
def test_a_mistaken_column_is_refused(monkeypatch, columns, message):
    monkeypatch.setattr(Weighted, "columns", columns)
    with pytest.raises(UserError, match=re.escape(message)):
        load_config({"task": Weighted})


def test_a_section_belongs_to_its_task_and_to_subclasses_of_it():
    assert load_config({"task": Preference, "dpo.beta": 0.5}).get_task().beta == 0.5
    with pytest.raises(UserError, match=r"dpo\.beta is set, but the task is \S+:Weighted\. Set task=dpo, or remove"):
        load_config({"task": Weighted, "dpo.beta": 0.5})
