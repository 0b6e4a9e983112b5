"""Cut ids as names of files and as text. An id may come from a file name that is not UTF-8."""

import hashlib
from urllib.parse import quote

_LONGEST = 200


def file_stem(cut_id: str) -> str:
    """A name of its own for each id, which is never a path or a hidden file."""
    name = quote(cut_id, safe="", errors="surrogatepass")
    if name.startswith("."):
        name = f"%2E{name[1:]}"
    if len(name) > _LONGEST:
        name = f"{name[:_LONGEST]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name


def as_unicode(name: object) -> str:
    """``name`` as text that can be printed or stored as UTF-8. A byte that was not UTF-8 is spelt as an escape."""
    return str(name).encode(errors="backslashreplace").decode()
