"""The Python API page is written by hand, so these tests check that it keeps up with the code."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import ulysft
from ulysft.batch import ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.sampling.episodes import Episode
from ulysft.tasks.base import Head

PAGE = (Path(__file__).parents[2] / "docs/reference/python-api.md").read_text()
# Users receive or subclass these classes and do not construct them, so the page shows no constructor.
WITHOUT_CONSTRUCTOR = ("Callback", "Config", "StepPlan", "Task")
CALLABLES = [name for name in ulysft.__all__ if name not in WITHOUT_CONSTRUCTOR]


def section(heading):
    """Return the text under a heading, up to the next heading of the same or a higher level."""
    level = heading.index(" ")
    match = re.search(rf"^{re.escape(heading)}\n(.*?)(?=^#{{1,{level}}} |\Z)", PAGE, re.MULTILINE | re.DOTALL)
    assert match, f"The page has no heading {heading}."
    return match[1]


def section_of(name):
    return section(f"## `ulysft.{name}`")


def undocumented(names, text):
    """Return the names that the text does not show in code font."""
    return [name for name in names if f"`{name}`" not in text]


def undocumented_members(cls, text):
    """Return the public attributes that the text lacks, and the methods that it lacks with their parameters."""
    missing = []
    for name in {*vars(cls), *inspect.get_annotations(cls)}:
        if name.startswith("_"):
            continue
        member = getattr(cls, name, None)
        expected = name
        if inspect.isroutine(member):
            parameters = [p for p in inspect.signature(member).parameters.values() if p.name != "self"]
            expected += f"({', '.join(map(as_written, parameters))})"
        missing += undocumented([expected], text)
    return missing


def as_written(parameter):
    """Return a parameter as the page writes it: with its default, and without its type."""
    default = parameter.default
    if default is parameter.empty:
        return parameter.name
    if inspect.isroutine(default):
        return f"{parameter.name}={default.__module__}.{default.__name__}"
    return f"{parameter.name}={default!r}".replace("'", '"')


def test_each_public_name_has_a_heading_and_no_other_name_has():
    assert sorted(re.findall(r"^## `ulysft\.(\w+)`$", PAGE, re.MULTILINE)) == sorted(ulysft.__all__)


@pytest.mark.parametrize("name", CALLABLES)
def test_a_signature_is_that_of_the_code_and_each_parameter_is_explained(name):
    parameters = inspect.signature(getattr(ulysft, name)).parameters
    expected = [as_written(p) for p in parameters.values() if p.kind != p.KEYWORD_ONLY]
    keywords = [as_written(p) for p in parameters.values() if p.kind == p.KEYWORD_ONLY]
    if keywords:
        expected += ["*", *keywords]

    signature, explanation = section_of(name).split("\n```\n", 1)
    written = signature[signature.index("(") + 1 : signature.rindex(")")]
    assert written.replace(",", " ").split() == expected
    assert not undocumented(parameters, explanation)


@pytest.mark.parametrize("name", ["Callback", "Task", "Trainer"])
def test_each_attribute_and_each_method_with_its_parameters_is_listed(name):
    assert not undocumented_members(getattr(ulysft, name), section_of(name))


def test_the_fields_of_the_settings_and_of_a_step_plan_are_listed():
    assert not undocumented(ulysft.Config.model_fields, section_of("Config"))
    assert not undocumented([field.name for field in dataclasses.fields(ulysft.StepPlan)], section_of("StepPlan"))


def test_all_methods_of_an_episode_are_listed():
    methods = [name for name in vars(Episode) if not name.startswith("_")]
    assert len(methods) == 3 and all(f"`{name}(" in section("## The episode") for name in methods)


def test_all_that_a_loss_receives_is_listed():
    assert not undocumented_members(Head, section("## The head"))
    assert not undocumented(MicroBatch.__annotations__, section("## The batch"))
    for heading, named_tuple in (("Segments", Segment), ("Examples", ExampleInfo), ("The step", StepInfo)):
        assert not undocumented(named_tuple._fields, section(f"### {heading}"))
