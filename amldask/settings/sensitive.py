"""What looks like a secret."""

from __future__ import annotations

import os
import re

from amldask.errors import without_credentials

SECRET_LIKE = re.compile(
    r"(?i)secret|passw|passphrase|token(?!ize)|credential|conn.*str|apikey"
    r"|(^|[-_.])(key|sas|pat|cert|pwd?|(pg|db|ssh)?pass)($|[-_.])"
)
SECRET_VALUE = re.compile(
    r"(?i)(account|access|api_?)key=[^$\s]|\bpwd=[^$\s]|PRIVATE KEY-----|\bbearer\s[^$]|\beyJ[\w-]+\.eyJ"
    r"|://[^/\s]+/t/[\w-]{16,}/"
)
#: No secret, whatever its name: nothing, a switch, a small number, or an option.
HARMLESS = re.compile(r"(?i)|true|false|\d{1,4}|--[\w-]+")
NAMES_A_FILE = re.compile(r"(?i)(file|path|dir)$")
#: Where pip or a shell is to put in a variable's value, with the name that stands before a password.
PLACEHOLDER = re.compile(r"(?:[\w.-]+:)?(?:\$\{?\w+\}?:?)+@|\w+=[\"']?[$`]")


def holds_secret(text: str) -> bool:
    """Whether it has a password or a token in a URL, a connection string or a key."""
    text = PLACEHOLDER.sub("", text)
    return without_credentials(text) != text or bool(SECRET_VALUE.search(text))


def is_secret(name: str, value: str) -> bool:
    """The path of a file is none, as in SSL_CERT_FILE."""
    is_path = os.path.isabs(value) and (os.path.exists(value) or NAMES_A_FILE.search(name))
    return holds_secret(value) or bool(
        SECRET_LIKE.search(name) and not is_path and not HARMLESS.fullmatch(value)
    )
