"""What a setting's annotation takes, so that values are read by what their setting wants and not by how they look."""

from typing import Annotated, Any, Literal, get_args, get_origin


def kinds(annotation: Any) -> set[Any]:
    """The types of single value in it, however deep in unions, lists and tables."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return set(map(type, inner))
    if origin is Annotated:
        return kinds(inner[0])
    return set().union(*map(kinds, inner)) if inner else {annotation}


def is_text(annotation: Any) -> bool:
    return kinds(annotation) - {type(None)} == {str}


def is_number(annotation: Any) -> bool:
    return bool((found := kinds(annotation)) & {int, float}) and bool not in found
