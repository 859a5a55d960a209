"""Finds the DeepSpeed configs, templates, examples and manual that come with ulysft."""

from pathlib import Path


def shipped(*parts: str) -> Path:
    """A path under the checkout's top folder, or under the copy of it that a wheel carries."""
    package = Path(__file__).resolve().parent
    root = package / "_shipped" if (package / "_shipped").is_dir() else package.parent
    return root.joinpath(*parts)
