"""From the name that a user gives a corpus to a path on this machine."""

from pathlib import Path

from lhotse_ext.files import user_path


def local_corpus(corpus: str | Path) -> Path:
    """The file or folder that ``corpus`` stands for."""
    return user_path(corpus)
