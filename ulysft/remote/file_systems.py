"""Opens fsspec's file systems so that a stalled server raises an error, which `retry.retried` then handles."""

from typing import Any

import fsspec
from fsspec.config import conf

from ulysft.remote import retry


def open_file_system(url: str) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the path within it. The user's own fsspec settings win."""
    options: dict[str, Any] = {}
    for protocol in {part.partition("://")[0] for part in url.split("::") if "://" in part}:
        configured = conf.get(protocol, {})
        if protocol in ("http", "https"):
            from aiohttp import ClientTimeout

            timeout = ClientTimeout(total=None, sock_connect=retry.READ_TIMEOUT, sock_read=retry.READ_TIMEOUT)
            options[protocol] = {"client_kwargs": {"timeout": timeout} | configured.get("client_kwargs", {})}
        elif protocol in ("s3", "s3a"):
            # botocore and s3fs would each try five times without a word, which takes minutes.
            one_try = {"read_timeout": retry.READ_TIMEOUT, "retries": {"total_max_attempts": 1}}
            options[protocol] = {"config_kwargs": one_try | configured.get("config_kwargs", {})}
    system, path = fsspec.url_to_fs(url, **options)
    if "s3" in system.protocol:
        system.retries = 1
    return system, path
