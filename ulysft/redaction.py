"""Removes the secrets that a URL can carry: a password or token before the host, and a signature in the query."""

import re

_CREDENTIALS = re.compile(
    r"""
    (?: (?<=://)[^/\s]*:                            # `user:password@` is a secret under any scheme.
      | (?<=http://) | (?<=https://) | (?<=ftp://)  # Here `token@` is one too, but not in abfs://container@account.
    ) [^/\s?]*@
    # A password may hold a slash that is not escaped, as many of AWS's secret keys do. But digits alone are a port.
    | (?<=://)[^/\s:\[]*: (?!\d*/) [^\s?@]*@
    """,
    re.IGNORECASE | re.VERBOSE,
)
# In both patterns, group 1 is what comes before the query. Outside HTTP, a question mark can also be part of a glob,
# so there a query must begin with `name=`.
_QUERY_IN_URL = re.compile(r"(https?://[^?]*(?=\?)|://[^?]*(?=\?[\w.-]+=)).*", re.IGNORECASE | re.DOTALL)
# In a message, a URL ends at white space, and any quote or punctuation before that belongs to the sentence.
_QUERY_IN_TEXT = re.compile(
    r"""(https?://[^?\s]*(?=\?)|://[^?\s]*(?=\?[\w.-]+=))\S*?(?=['"]?[:.,)]*(\s|$))""", re.IGNORECASE
)


def without_credentials(url: str) -> str:
    """Return a URL without the user, password or token before its host. The query stays."""
    return _CREDENTIALS.sub("", url)


def public_url(url: str) -> str:
    """Return a URL as it may be shown or stored. A path or a hub id is returned unchanged."""
    return _QUERY_IN_URL.sub(r"\1", without_credentials(url))


def has_secret(url: str) -> bool:
    """Return whether a URL has credentials or a query, either of which may be secret."""
    return public_url(url) != url


def redact(text: str) -> str:
    """Return a message with the secrets of all its URLs removed."""
    return _QUERY_IN_TEXT.sub(r"\1", without_credentials(text))
