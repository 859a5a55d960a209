"""Removes the secrets that a URL can carry: a password or token before the host, and a signature in the query."""

import re

# Under other schemes a name without a password is no secret, as in abfs://container@account.
# A password may hold a slash that is not escaped, as many of AWS's secret keys do. Digits before a slash are a port.
_CREDENTIALS = re.compile(
    r"(?i)(?:(?<=://)[^/\s]*:|(?<=http://)|(?<=https://)|(?<=ftp://))[^/\s?]*@|(?<=://)[^/\s:\[]*:(?!\d*/)[^\s?@]*@"
)
# Outside HTTP, a question mark can also be part of a glob, so there a query must begin with `name=`.
_URL_QUERY = re.compile(r"(https?://[^?]*(?=\?)|://[^?]*(?=\?[\w.-]+=)).*", re.IGNORECASE | re.DOTALL)
_QUERY_IN_TEXT = re.compile(
    r"""(https?://[^?\s]*(?=\?)|://[^?\s]*(?=\?[\w.-]+=))\S*?(?=['"]?[:.,)]*(\s|$))""", re.IGNORECASE
)


def without_credentials(url: str) -> str:
    return _CREDENTIALS.sub("", url)


def public_url(url: str) -> str:
    """Return a URL as it may be shown or stored. A path or a hub id is returned unchanged."""
    return _URL_QUERY.sub(r"\1", without_credentials(url))


def has_secret(url: str) -> bool:
    return public_url(url) != url


def redact(text: str) -> str:
    """Return a message with the secrets of all its URLs removed."""
    return _QUERY_IN_TEXT.sub(r"\1", without_credentials(text))
