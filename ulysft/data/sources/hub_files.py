"""Addresses and reads files on the Hugging Face Hub.

A commit never changes, so it is listed once, and its files are then read without calls to the Hub's API.
"""

import re
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from fsspec.spec import AbstractBufferedFile

from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.remote.retry import READ_TIMEOUT
from ulysft.shipped import shipped

_HUB_URL = re.compile(
    r"hf://(?!buckets/)(?:(?P<kind>dataset|space)s/)?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?",
    re.DOTALL,
)
_PARTIAL_CONTENT = 206


class Address(NamedTuple):
    """A repository on the Hub, or a path inside one."""

    kind: str  # "dataset", "space" or "model".
    repository: str
    revision: str | None
    path: str = ""

    @classmethod
    def parse(cls, url: str) -> Self | None:
        """Return the address in an hf:// URL. Any other URL, and a chain of file systems, gives None."""
        match = None if "::" in url else _HUB_URL.fullmatch(url)
        if match is None:
            return None
        revision = unquote(match["revision"]) if match["revision"] else None
        return cls(match["kind"] or "model", match["repository"], revision, match["path"] or "")

    def with_revision(self, revision: str | None) -> Self:
        return self._replace(revision=revision)

    @property
    def url(self) -> str:
        prefix = "" if self.kind == "model" else f"{self.kind}s/"
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        path = f"/{self.path}" if self.path else ""
        return f"hf://{prefix}{self.repository}{revision}{path}"

    @property
    def commits_key(self) -> str:
        """The key under which `hub.Commits` holds the commit that this revision stands for."""
        return self._replace(revision=self.revision or "main", path="").url.removeprefix("hf://")


def offline_error(source: str) -> UserError:
    """Return the error for a source that must be read from the Hub, although HF_HUB_OFFLINE is set."""
    hint = (
        "On a machine with a network, run `ulysft prepare` with the same settings and the same data.cache_dir. To "
        f"stream the data instead, see {shipped('docs', 'reference', 'remote.md')}."
    )
    return UserError(
        f"HF_HUB_OFFLINE is set, and no token cache has been built from {source} with these settings.", hint
    )


class HubFile(AbstractBufferedFile):
    """Reads a file on the Hub with range requests.

    The Hub's own file system would list the file's folder first, on every rank.
    """

    def __init__(self, address: Address, size: int, block_size: int) -> None:
        if hub.is_offline():
            raise offline_error(address.with_revision(None).url)
        self.address = address
        super().__init__(None, address.url, block_size=block_size, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        address = self.address
        url = hf_hub_url(address.repository, address.path, repo_type=address.kind, revision=address.revision)
        headers: Any = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=headers, timeout=READ_TIMEOUT, follow_redirects=True)
        hf_raise_for_status(response)
        if response.status_code == _PARTIAL_CONTENT:
            return response.content
        return response.content[start:end]  # The server has ignored the range, and sent the entire file.
