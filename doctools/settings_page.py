"""Writes the reference page of settings, from the types, defaults and docstrings in the schema."""

import ast
import inspect
import itertools
import re
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from ulysft.config import setting_types
from ulysft.config.data_settings import Source
from ulysft.config.schema import Config
from ulysft.config.section import Section

_INTRODUCTION = """\
# Settings

This page lists every setting. Settings go in a YAML file, and `key=value` arguments on the command line override
the file:

```bash
ulysft train --config run.yaml train.lr=1e-5 output_dir=runs/slower
```

A dotted key such as `train.lr` stands for the key `lr` in the file's `train` section. [Configuration](configuration.md)
explains how values are written, and how the DeepSpeed JSON relates to the settings.

## General"""
_TYPE_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    type(None): "`null`",
    Source: "a mapping",
}
_CONTAINER_NAMES = {list: "a list", tuple: "a list", dict: "a mapping"}
_DERIVED_DEFAULTS = {"output_dir": "runs/NAME"}  # The loader replaces the schema's default for these settings.
# The sections that most runs set come first. Any other section follows them.
_FIRST_SECTIONS = ("model", "lora", "data", "train", "memory")


def render() -> str:
    """Return the page's Markdown."""
    sections = {
        name: type(field.default) for name, field in Config.model_fields.items() if isinstance(field.default, Section)
    }
    paragraphs = [_INTRODUCTION, *_describe_settings(Config, prefix="")]
    for name in dict.fromkeys([*_FIRST_SECTIONS, *sections]):
        paragraphs += [f"## `{name}`", str(inspect.getdoc(sections[name]))]
        paragraphs += _describe_settings(sections[name], prefix=f"{name}.")
        if name == "data":
            paragraphs += ["## Sources", str(inspect.getdoc(Source)), *_describe_source_keys()]
    return "\n\n".join(paragraphs) + "\n"


def _describe_settings(section: type[Section], prefix: str) -> list[str]:
    """Return a heading, a line with the type and the default, and the description, for each setting of a section."""
    docstrings = _attribute_docstrings(section)
    annotations = get_type_hints(section, include_extras=True)
    paragraphs = []
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            continue
        if name not in docstrings:
            raise ValueError(f"The setting {prefix}{name} has no docstring. Add one below its definition.")
        accepted = _join_with_or(_accepted_values(annotations[name]))
        default = _DERIVED_DEFAULTS.get(prefix + name) or _as_yaml(field.default)
        paragraphs += [f"### `{prefix}{name}`", f"**Type:** {accepted}. **Default:** `{default}`.", docstrings[name]]
    return paragraphs


def _describe_source_keys() -> list[str]:
    """Return a table of the keys that a source's mapping may have."""
    rows = [f"| `{key}` | {' '.join(text.split())} |" for key, text in _attribute_docstrings(Source).items()]
    return ["\n".join(["| Key | Meaning |", "| --- | --- |", *rows])]


def _attribute_docstrings(section: type[Section]) -> dict[str, str]:
    """Return the string that follows each field in a class's source. Python does not keep these at run time."""
    (class_definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(class_definition, ast.ClassDef)
    docstrings = {}
    for pair in itertools.pairwise(class_definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = inspect.cleandoc(text)
    return docstrings


def _accepted_values(annotation: Any) -> list[str]:
    """Return a phrase for each kind of value that an annotation allows, such as "an integer" or "`auto`"."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation == setting_types.Duration:
        return ["a duration"]
    if origin is Annotated:
        return _accepted_values(arguments[0])
    if origin in (Union, UnionType):
        return [phrase for argument in arguments for phrase in _accepted_values(argument)]
    if origin is Literal:
        return [f"`{choice}`" for choice in arguments]
    if origin in _CONTAINER_NAMES:
        return [_CONTAINER_NAMES[origin]]
    return [_TYPE_NAMES[annotation]]


def _join_with_or(phrases: list[str]) -> str:
    if len(phrases) == 1:
        return phrases[0]
    return f"{', '.join(phrases[:-1])} or {phrases[-1]}"


def _as_yaml(value: Any) -> str:
    """Return a value as one would write it in a settings file."""
    return re.sub(r"^\[|\]\n$", "", yaml.safe_dump([value], default_flow_style=True))
