"""Respells YAML so that its values are read as they were meant.

YAML 1.1 types a bare word by its looks: `010` is 8, `1:00:00` is 3,600, and a folder `1.10` is the number 1.1. What it
has made of one cannot be undone afterwards, so the word is respelt first, on its own line.
"""

import json
import re
from collections.abc import Iterator

import yaml

from ulysft.config.kinds import is_text
from ulysft.config.schema import annotations

_PADDED = re.compile(r"[-+]?0[\d_]*\d")
_CLOCK = re.compile(r"[-+]?\d[\d_]*(:\d+)+(\.[\d_]*)?")
_NULL, _BOOL, _MERGE = (f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "merge"))
_TEXT_SETTINGS = {name for name, annotation in annotations().items() if is_text(annotation)}


def respell(text: str, key: str = "") -> str:
    """`text` is a settings file, or the value of `key` on the command line. Raises `yaml.YAMLError`."""
    words = list(_words(yaml.compose(text), key, set(), typed=bool(key)))
    for node, word in sorted(words, key=lambda found: -found[0].end_mark.index):
        end = node.end_mark.index  # a node's start lies before its anchor
        text = text[: end - len(node.value)] + word + text[end:]
    return text


def _words(node: yaml.Node | None, key: str, seen: set[int], *, typed: bool) -> Iterator[tuple[yaml.Node, str]]:
    """Each scalar that would be misread, and what to write for it. With `typed`, a `no` may be text."""
    if id(node) in seen:  # through an alias
        return
    seen.add(id(node))
    if isinstance(node, yaml.MappingNode):
        for name, value in node.value:
            if name.tag == _BOOL and not name.style:
                yield name, json.dumps(name.value)
            in_table = key in _TEXT_SETTINGS
            inner = key if in_table or name.tag == _MERGE else f"{key}.{name.value}".lstrip(".")
            yield from _words(value, inner, seen, typed=typed or in_table)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _words(item, key, seen, typed=True)
    elif isinstance(node, yaml.ScalarNode) and not node.style and node.tag != _NULL:
        if key in _TEXT_SETTINGS:
            # A file's `marker: no` may as well mean "none". It stays a boolean, which the schema refuses.
            if re.fullmatch(r"[\w.:+=-]+", node.value, re.ASCII) and (typed or node.tag != _BOOL):
                yield node, json.dumps(node.value)
        elif _CLOCK.fullmatch(node.value):
            yield node, json.dumps(node.value)
        elif _PADDED.fullmatch(node.value):
            yield node, re.sub(r"(?<![\d_])[0_]+(?=\d)", "", node.value)
