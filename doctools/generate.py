"""Rewrites the manual's generated pages: `python -m doctools.generate`.

The pages are committed, so that they can be read in the repository. A test fails if one of them is out of date.
"""

from pathlib import Path

from doctools import commands_page, settings_page

_REFERENCE = Path(__file__).resolve().parents[1] / "docs" / "reference"
_NOTICE = "<!-- `make docs` generates this page from {source}. Edit that source, and not this file. -->\n"


def generated_pages() -> dict[Path, str]:
    """Return the text that each generated page should have."""
    return {
        _REFERENCE / "settings.md": settings_page.render() + "\n" + _NOTICE.format(source="ulysft/config/schema.py"),
        _REFERENCE / "commands.md": commands_page.render() + "\n" + _NOTICE.format(source="ulysft/cli/"),
    }


if __name__ == "__main__":
    for path, text in generated_pages().items():
        path.write_text(text, encoding="utf-8")
