"""MkDocs hooks that put the README, and the other files that the manual links to, into the site.

The manual's links are written for the repository, where a page may link to any file. MkDocs sees only docs/. So each
linked file outside that folder becomes a page of the site, and the links are rewritten to lead there.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

_REPOSITORY = Path(__file__).resolve().parents[1]
_LINK_TARGET = re.compile(r"(?<=\]\()[^)#\s]+")  # The path in `[text](path#anchor)`.
_LANGUAGES = {".py": "python", ".sh": "bash", ".sbatch": "bash", ".yaml": "yaml", ".json": "json", ".toml": "toml"}

# For each page of the site that comes from a Markdown file, that file's path in the repository.
_repository_paths: dict[str, str] = {}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Add the README as the home page, and then every file outside docs/ that a page links to."""
    _repository_paths.clear()
    pending = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    seen = set(pending)
    while pending:
        path = pending.pop()
        text = (_REPOSITORY / path).read_text(encoding="utf-8")
        if path.endswith(".md"):
            _repository_paths[_site_path(path)] = path
            linked = {_resolve(target, path) for target in _LINK_TARGET.findall(text)}
            new_paths = {other for other in linked - seen if other and not other.startswith("docs/")}
            seen |= new_paths
            pending += new_paths
        else:
            text = _listing(path, text)
        if not path.startswith("docs/"):
            files.append(File.generated(config, _site_path(path), content=text, inclusion=InclusionLevel.NOT_IN_NAV))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Rewrite a page's links from paths in the repository to paths in the site."""
    path = _repository_paths.get(page.file.src_uri)
    if path is None:
        return markdown

    def rewrite(match: re.Match[str]) -> str:
        linked_path = _resolve(match[0], path)
        if not linked_path:
            return match[0]  # This is a URL, or a broken link that MkDocs will report.
        return posixpath.relpath(_site_path(linked_path), posixpath.dirname(page.file.src_uri) or ".")

    return _LINK_TARGET.sub(rewrite, markdown)


def _resolve(target: str, linking_path: str) -> str:
    """Return the repository path of the file that a link leads to, or an empty string if there is no such file."""
    path = posixpath.normpath(posixpath.join(posixpath.dirname(linking_path), target))
    return path if (_REPOSITORY / path).is_file() else ""


def _site_path(path: str) -> str:
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"repository/{path.removesuffix('.md')}.md"


def _listing(path: str, text: str) -> str:
    """Return a page that shows a file as code. Searches leave such pages out."""
    language = _LANGUAGES.get(posixpath.splitext(path)[1], "text")
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n``````{language}\n{text.rstrip()}\n``````\n"
