"""Finds the DeepSpeed configs, templates, examples and manual that come with ulysft."""

from pathlib import Path


def shipped(*parts: str) -> Path:
    """Return a path under the checkout's top folder, or under the copy of that folder which a wheel carries."""
    package_folder = Path(__file__).resolve().parent
    wheel_copy = package_folder / "_shipped"
    root = wheel_copy if wheel_copy.is_dir() else package_folder.parent
    return root.joinpath(*parts)
