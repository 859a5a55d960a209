"""Loads YAML so that each value is read as its setting means it.

YAML 1.1 types an unquoted word by its looks: `010` is 8, `1:00:00` is 3,600, and a folder `1.10` is the number 1.1.
So a document is loaded twice, by loaders that lack those rules. Settings that take text get their values from the one
that leaves every word as it is, and the rest from the one that knows booleans and ordinary numbers. Pydantic cannot do
all the conversion, because `model.config` has no schema, and because `${train.lr}` is resolved before validation.
"""

import re
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import ConstructorError

from ulysft.config.data_settings import SOURCE_SETTINGS
from ulysft.config.schema import SETTING_FIELDS, Config
from ulysft.config.setting_types import takes_only_text

# What `load_yaml` raises for text that it cannot read. A malformed number is a ValueError.
YAML_ERRORS = (yaml.YAMLError, ValueError, RecursionError)

_TEXT_SETTINGS = {key for key, field in SETTING_FIELDS.items() if takes_only_text(field.annotation)}
_SECTIONS = Config.model_fields.keys() - SETTING_FIELDS.keys()
_MAX_NODES = 100_000  # A few aliases can make a document endless, or exponentially large.

_TAG = "tag:yaml.org,2002:"
_INT = re.compile(r"[-+]?([0-9][0-9_]*|0b[01_]+|0x[0-9a-fA-F_]+)$")
_FLOAT = re.compile(
    r"""( [-+]?[0-9][0-9_]* (\.[0-9_]*)? [eE][-+]?[0-9]+    # YAML 1.1 would read 1e-5 as text.
        | [-+]?[0-9][0-9_]* \.[0-9_]*
        | \.[0-9][0-9_]* ([eE][-+][0-9]+)?
        | [-+]?\.(inf|Inf|INF) | \.(nan|NaN|NAN)
        )$""",
    re.VERBOSE,
)


def load_yaml(text: str, key: str = "") -> Any:
    """Load a settings file, or, if `key` is given, the value that the command line gives that setting or section."""
    typed_value = yaml.load(text, _TypedLoader)
    text_value = yaml.load(text, _TextLoader)
    return _choose_by_setting(key, typed_value, text_value, from_file=not key)


def _choose_by_setting(key: str, typed_value: Any, text_value: Any, *, from_file: bool) -> Any:
    """Return the reading that suits the setting `key`, or for a section the one that suits each of its settings."""
    if key in _TEXT_SETTINGS:
        # In a file, `marker: no` may as well mean "no marker". It stays a boolean, which the schema refuses.
        is_ambiguous = from_file and isinstance(typed_value, bool)
        return typed_value if is_ambiguous else text_value
    if key in SOURCE_SETTINGS:
        return _choose_for_sources(typed_value, text_value, from_file=from_file)
    holds_settings = not key or key in _SECTIONS
    if holds_settings and isinstance(typed_value, dict):
        prefix = f"{key}." if key else ""
        return {
            name: _choose_by_setting(f"{prefix}{name}", value, text_value.get(name), from_file=from_file)
            for name, value in typed_value.items()
        }
    return typed_value


def _choose_for_sources(typed_value: Any, text_value: Any, *, from_file: bool) -> Any:
    """Read each path as text, and each key of a source's mapping as the `data` setting of the same name is read."""
    if isinstance(typed_value, list):
        entries = zip(typed_value, text_value, strict=True)
        return [
            _choose_for_sources(typed, text, from_file=from_file) if isinstance(typed, dict) else text
            for typed, text in entries
        ]
    if isinstance(typed_value, dict):
        source = _choose_by_setting("data", typed_value, text_value, from_file=from_file)
        if "path" in source:
            source["path"] = text_value["path"]
        return source
    return typed_value if from_file and isinstance(typed_value, bool) else text_value


def _standard_resolvers(*type_names: str) -> dict[str, list[tuple[str, re.Pattern[str]]]]:
    """Return PyYAML's table of implicit resolvers, with only those for the named types."""
    tags = {_TAG + name for name in type_names}
    table = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        table[first_character] = [(tag, pattern) for tag, pattern in resolvers if tag in tags]
    return table


class _TextLoader(yaml.SafeLoader):
    """Reads every unquoted word as text, except for null and the merge key `<<`."""

    yaml_implicit_resolvers = _standard_resolvers("null", "merge")


class _TypedLoader(yaml.SafeLoader):
    """Reads booleans and numbers too, but no octal or base-60 numbers and no dates. It refuses duplicate keys."""

    yaml_implicit_resolvers = _standard_resolvers("null", "merge", "bool")

    def construct_document(self, node: yaml.Node) -> Any:
        nodes = [node]  # The list grows as it is walked, by the children of each node.
        for parent in nodes:
            if isinstance(parent, yaml.SequenceNode):
                nodes += parent.value
            elif isinstance(parent, yaml.MappingNode):
                _prepare_keys(parent)
                nodes += [value for _, value in parent.value]
            if len(nodes) > _MAX_NODES:
                raise ConstructorError(problem=f"it expands to over {_MAX_NODES:,} values")
        return super().construct_document(node)


def _prepare_keys(mapping: yaml.MappingNode) -> None:
    """Keep keys such as `on` as text, and refuse a key that is given twice, of which PyYAML would take the last."""
    names = set()
    for key, _ in mapping.value:
        if key.tag == _TAG + "bool":
            key.tag = _TAG + "str"
        if key.tag == _TAG + "str" and isinstance(key, yaml.ScalarNode):
            if key.value in names:
                raise ConstructorError(problem=f"found duplicate key {key.value}", problem_mark=key.start_mark)
            names.add(key.value)


def _construct_int(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> int:
    """Read an integer, in which leading zeros are only padding."""
    digits = loader.construct_scalar(node).replace("_", "")
    has_base_prefix = digits.lstrip("+-").startswith(("0b", "0x"))
    return int(digits, 0 if has_base_prefix else 10)


def _construct_path(loader: yaml.SafeLoader, class_name: str, node: yaml.SequenceNode) -> str:
    """Read a `pathlib.Path` as `yaml.dump` and OmegaConf write it when a program saves its settings."""
    return str(Path(*map(str, loader.construct_sequence(node))))


_TypedLoader.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
_TypedLoader.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+0123456789."))
_TypedLoader.add_constructor(_TAG + "int", _construct_int)
_TypedLoader.add_multi_constructor(_TAG + "python/object/apply:pathlib.", _construct_path)
_TextLoader.add_multi_constructor(_TAG + "python/object/apply:pathlib.", _construct_path)
