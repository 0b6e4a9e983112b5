"""File names from cut ids."""

import hashlib
from urllib.parse import quote

_LONGEST = 200


def file_stem(cut_id: str) -> str:
    """A name of its own for each id, which is never a path or a hidden file."""
    name = quote(cut_id, safe="")
    name = f"%2E{name[1:]}" if name.startswith(".") else name
    if len(name) > _LONGEST:
        name = f"{name[:_LONGEST]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
    return name
