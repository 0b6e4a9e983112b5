"""Ready-made SNAC codes in a column of text, as in VoiceAssistant-400K: ``# 1 2 3 4 5 6 7 # 8 9 ...``."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lhotse_ext.corpora.entries import Clip
from lhotse_ext.errors import DataError
from lhotse_ext.files import writing_in
from lhotse_ext.store.fields import field_entries
from lhotse_ext.store.shards import ready_made_shard, store_arrays

FIELD = "snac"
_SLOTS, _CODEBOOK_SIZE, _FRAME_SECONDS = 7, 4096, 2048 / 24000
#: The corpus does not say which weights made the codes. Only the 24 kHz model has seven slots.
_PROVENANCE = {"extractor": "snac", "frame_shift": _FRAME_SECONDS, "codebook_size": _CODEBOOK_SIZE, "slots": _SLOTS}
_START = re.compile(r"\s*#(\s+\d+){7}")
_NOT_A_CODE = re.compile(r"[^#0-9\s]|\d{6}")


def looks_like_codes(value: Any) -> bool:
    """Whether a cell begins as codes do."""
    return isinstance(value, str) and bool(_START.match(value))


def parse_codes(text: Any) -> np.ndarray:
    """Give a cell's codes as int16 ``(frames, 7)``.

    :raises DataError: they are not whole frames of raw codes.
    """
    if not isinstance(text, str) or not text.replace("#", "").strip():
        raise DataError("it holds no codes. Fill them in.")
    if stray := _NOT_A_CODE.search(text):
        found = text[max(0, stray.start() - 10) : stray.end() + 10]
        raise DataError(f"it holds {found!r}, but only '#' and raw codes below {_CODEBOOK_SIZE} belong there.")
    groups = [group.split() for group in text.split("#")]
    if odd := next((group for group in groups if len(group) % _SLOTS), None):
        raise DataError(f"it has {len(odd)} codes after a '#', but a frame has {_SLOTS}. Encode the audio again.")
    codes = np.array([int(code) for group in groups for code in group])
    if codes.max() >= _CODEBOOK_SIZE:
        raise DataError(f"it holds {codes.max()}, but SNAC's raw codes are below {_CODEBOOK_SIZE}. Remove any offset.")
    return codes.astype(np.int16).reshape(-1, _SLOTS)


def store_codes(output_dir: Path, texts: Mapping[str, Any]) -> dict[str, Clip | DataError]:
    """Store some cells' codes in one file, unless an earlier run has. Give a clip without audio for each cell."""
    arrays: dict[str, np.ndarray] = {}
    clips: dict[str, Clip | DataError] = {}
    digest = xxhash.xxh3_128()
    for key, text in texts.items():
        try:
            arrays[key] = parse_codes(text)
        except DataError as error:
            clips[key] = error
        else:
            digest.update(f"{key} {len(arrays[key])} ".encode() + arrays[key].tobytes())
    path = ready_made_shard(output_dir, digest.hexdigest()[:24])
    if arrays and not path.is_file():
        with writing_in(path.parent):
            store_arrays(path, arrays)
    for key, codes in arrays.items():
        duration = round(len(codes) * _FRAME_SECONDS, 9)
        field = field_entries(FIELD, path, key, codes.shape, duration, _PROVENANCE)
        clips[key] = Clip("", "", duration=duration, custom=field)
    return clips
