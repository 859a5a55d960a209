"""Files on the hub. A commit does not change, so it is listed once, and its files are read without the hub's API."""

import re
from typing import Any, NamedTuple, Self
from urllib.parse import quote, unquote

from fsspec.spec import AbstractBufferedFile

from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.remote.retry import READ_TIMEOUT

_URL = re.compile(
    r"hf://(?!buckets/)(?:(dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?", re.S
)


class Address(NamedTuple):
    kind: str  # dataset, space or model
    repository: str
    revision: str | None
    path: str = ""

    @classmethod
    def of(cls, url: str) -> Self | None:
        found = "::" not in url and _URL.fullmatch(url)
        return cls(found[1] or "model", found[2], found[3] and unquote(found[3]), found[4] or "") if found else None

    def at(self, revision: str | None) -> Self:
        return self._replace(revision=revision)

    @property
    def url(self) -> str:
        prefix, revision = "" if self.kind == "model" else f"{self.kind}s/", quote(self.revision or "", safe="")
        return f"hf://{prefix}{self.repository}{'@' * bool(revision)}{revision}{'/' * bool(self.path)}{self.path}"

    @property
    def key(self) -> str:
        """In `Commits`."""
        return self._replace(revision=self.revision or "main", path="").url.removeprefix("hf://")


def needs_the_hub(what: str) -> UserError:
    hint = (
        "Run `ulysft prepare` with the same settings and data.cache_dir where there is a network. To stream, download "
        "the files with `hf download --repo-type dataset --local-dir`, and name that folder."
    )
    return UserError(f"HF_HUB_OFFLINE is set, and no store has been prepared from {what} for these settings.", hint)


class HubFile(AbstractBufferedFile):
    """The hub's own file system would list the file's folder first, on every rank."""

    def __init__(self, address: Address, size: int, block_size: int) -> None:
        if hub.is_offline():
            raise needs_the_hub(address.at(None).url)
        self.address = address
        super().__init__(None, address.url, block_size=block_size, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        kind, repository, commit, path = self.address
        headers: Any = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        url = hf_hub_url(repository, path, repo_type=kind, revision=commit)
        response = get_session().get(url, headers=headers, timeout=READ_TIMEOUT, follow_redirects=True)
        hf_raise_for_status(response)
        return response.content if response.status_code == 206 else response.content[start:end]
