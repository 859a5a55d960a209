"""Opens fsspec's file systems so that a stalled server raises an error, which `call_with_retries` then handles."""

from typing import Any

import fsspec
from fsspec.config import conf as fsspec_settings

from ulysft.remote import retry


def open_file_system(url: str) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the path within it. The user's own fsspec settings override ours."""
    # fsspec chains file systems with "::", as in zip://data.jsonl::s3://bucket/archive.zip.
    protocols = {part.partition("://")[0] for part in url.split("::") if "://" in part}
    options: dict[str, Any] = {}
    for protocol in protocols:
        user_options = fsspec_settings.get(protocol, {})
        if protocol in ("http", "https"):
            options[protocol] = _http_options(user_options)
        elif protocol in ("s3", "s3a"):
            options[protocol] = _s3_options(user_options)
    file_system, path = fsspec.url_to_fs(url, **options)
    if "s3" in file_system.protocol:
        file_system.retries = 1  # s3fs has its own retries on top of botocore's, and they are just as silent.
    return file_system, path


def _http_options(user_options: dict[str, Any]) -> dict[str, Any]:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=retry.READ_TIMEOUT, sock_read=retry.READ_TIMEOUT)
    return {"client_kwargs": {"timeout": timeout} | user_options.get("client_kwargs", {})}


def _s3_options(user_options: dict[str, Any]) -> dict[str, Any]:
    # By default botocore tries five times without logging anything, which takes minutes.
    single_try = {"read_timeout": retry.READ_TIMEOUT, "retries": {"total_max_attempts": 1}}
    return {"config_kwargs": single_try | user_options.get("config_kwargs", {})}
