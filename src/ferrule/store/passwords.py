"""Removes a database's password from messages."""

import re
from pathlib import Path
from urllib.parse import unquote


def _secrets(where: str | Path) -> list[str]:
    """The passwords in a URL. Parsing is loose, because an unescaped character in a password is the usual error."""
    if isinstance(where, Path):
        return []
    found = re.findall(r"(?i)(?:password|passwd|pwd|token|secret)(?:=|%3D)((?:[^&]|&(?!\w+=))+)", where)
    if not re.match(r"sqlite[\w+]*:///", where):  # a file's name may hold anything
        found += re.findall(r"(?s)://[^:]*:(.+)@", where) or re.findall(r"://[^:/\[]*:(?!\d+(?:[/?]|$))([^/]+)", where)
    return found


def without_password(text: object, where: str | Path) -> str:
    """A driver's message may quote a piece of a password that it took for the host or the port."""
    whole = [form for secret in _secrets(where) for form in (secret, unquote(secret))]
    # A driver reads the text after an @ as a list of hosts, which it may split and quote in any way.
    parts = [part for secret in whole for part in re.split(r"\W" if "@" in secret else "[:/?&]", secret)]
    pieces = {*whole, *parts} - {""}
    if not pieces:
        return str(text)
    pattern = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
    return re.sub(rf"(?:(?<![A-Za-z0-9])|(?<=%3[Dd]))(?:{pattern})(?![A-Za-z0-9])", "***", str(text))


def explain(where: str | Path, error: Exception) -> str:
    """The database and its error, as text without the password."""
    cause = getattr(error, "orig", None) or error
    reason = without_password(cause, where).strip().partition("\n")[0] or type(cause).__name__
    return f"{without_password(where, where)}: {reason}"
