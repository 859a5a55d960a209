"""Quotes the user's text for an sbatch script, so that it arrives as typed and is never run as shell code."""

import os
import re
import shlex
from pathlib import Path

from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.redaction import has_secret, public_url
from ulysft.runtime import disk

# The escapes of bash's $'...' quotes.
_NAMED_ESCAPES = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": r"\\"}


def quote_directive(option: str, value: str) -> str:
    """Quote the value of an #SBATCH line.

    sbatch reads these lines itself, and not as a shell would: it expands no `$`, and a backslash escapes inside any
    quotes.
    """
    if not value.isprintable():
        raise UserError(
            f"--{option} is {value!r}, but an #SBATCH line cannot contain line breaks or other unprintable characters.",
            "Remove those characters.",
        )
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def quote_for_shell(text: str) -> str:
    """Quote one word for bash.

    Control characters are written as escapes, since sbatch refuses a script with a carriage return at a line's end.
    """
    if text.isprintable():
        return shlex.quote(text)
    return f"$'{''.join(map(_escape, text))}'"


def quote_argument(text: str, secrets_folder: Path) -> str:
    """Quote an argument of the job's command. One that holds a secret is saved in a private file, and read from it."""
    if not has_secret(text):
        return quote_for_shell(text)
    path = secrets_folder.absolute() / f".secret-{os.urandom(4).hex()}"
    with disk.writing(secrets_folder):
        secrets_folder.mkdir(parents=True, exist_ok=True)
        if not disk.write_private_text(path, text):
            problem = (
                f"{public_url(text)} contains a secret, which cannot be saved safely: other users can read every file "
                f"in {secrets_folder}."
            )
            raise UserError(
                problem, "Put that setting in a YAML file that only you can read, and pass the file as --config."
            )
    logger.info(
        f"{public_url(text)} contains a secret, so it is not written into the script. "
        f"The script reads it from {path}, which only you can read."
    )
    return f'"$(cat {quote_for_shell(str(path))})"'


def _escape(char: str) -> str:
    if char in _NAMED_ESCAPES:
        return _NAMED_ESCAPES[char]
    if char.isprintable():
        return char
    return "".join(rf"\x{byte:02x}" for byte in os.fsencode(char))
