"""Opening a speech-to-speech ``.pt`` list without running code from it or reading it all into memory."""

import os
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from lhotse_ext.errors import ConfigError, DataError

_ZIP_START = b"PK\x03\x04"
_PICKLE_START = b"\x80"  # torch.save before PyTorch 1.6, which cannot be memory-mapped.
_NOT_UNICODE = re.compile("[\ud800-\udfff]")  # Nor can a file with such bytes in its path.


def load_pt_list(path: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """The dicts of a ``torch.save``\\ d list. Their tensors are on the CPU, and are read only when used.

    What the dicts hold is not checked here.

    :raises ConfigError: the file cannot be opened.
    :raises DataError: loading it would run code, it is damaged, or it is not a list of dicts.
    """
    path = Path(path)
    items = _load(path)
    if not isinstance(items, list | tuple):
        raise DataError(
            f"{path} holds a {type(items).__name__}, not a list of dicts. Save one dict for each sample, in a list."
        )
    for index, item in enumerate(items):
        if not isinstance(item, dict):
            raise DataError(
                f"Item {index} of {path} is a {type(item).__name__}, not a dict. Save one dict for each sample."
            )
    return list(items)


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(len(_ZIP_START))
    except OSError as error:
        raise ConfigError(f"Cannot open {path}: {error.strerror}.") from error
    if not start.startswith((_ZIP_START, _PICKLE_START)):
        raise DataError(
            f"{path} was not written by torch.save, or is damaged. Copy or download it again; "
            "a file of about 130 bytes is a Git LFS pointer."
        )
    try:
        if start == _ZIP_START and not _NOT_UNICODE.search(str(path)):
            return torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
        with path.open("rb") as file:
            return torch.load(file, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # A damaged pickle raises anything from KeyError to struct.error.
        raise _refusal(path, error) from error


def _refusal(path: Path, error: Exception) -> DataError:
    """PyTorch's own messages advise turning the protection off, so only their cause is kept."""
    called = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
    if called or "TorchScript" in str(error):
        return DataError(
            f"{path} is refused: loading it would run code ({called[1] if called else 'TorchScript'}). "
            "Have its writer save only tensors, numbers, strings, lists and dicts; NumPy values are not among them."
        )
    cause = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0][:200]
    return DataError(
        f"{path} is damaged, cut short or not a plain torch.save file ({cause or type(error).__name__}). "
        "Copy or write it again."
    )
