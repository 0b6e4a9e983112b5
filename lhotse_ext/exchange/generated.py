"""Generated speech, written as a corpus that ``score`` and ``prepare`` read."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lhotse_ext.corpora.names import AUDIO_SUFFIXES
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.decoding import bears_our_name, write_wav
from lhotse_ext.exchange.outcome import check_new_id, file_stem
from lhotse_ext.files import json_line, refuse_to_replace, user_path, writing_in

_TABLE = "metadata.jsonl"


@dataclass(frozen=True)
class Speech:
    """One clip for :func:`write_speech`.

    :param audio: mono samples between -1 and 1.
    :param text: what the clip should say.
    :param details: further columns, such as ``speaker`` and ``language``. One that is None is left out.
    """

    id: str
    audio: np.ndarray
    sampling_rate: int
    text: str
    details: Mapping[str, Any] = field(default_factory=dict)


def write_speech(output: str | os.PathLike[str], clips: Iterable[Speech], *, overwrite: bool = False) -> int:
    """Write each clip as ``<id>.wav``, and their texts as ``metadata.jsonl``. Return the number of clips.

    ``output`` is checked before the first clip is asked for, so give a generator. Once there is a first clip, an
    earlier output in that folder is deleted. If the run is interrupted, the folder holds the clips so far.

    :param output: a folder, or for a single clip a ``.wav`` file.
    :param overwrite: also replace files that were not written this way.
    """
    output = user_path(output)
    if output.suffix.lower() == ".wav":
        refuse_to_replace([output], bears_our_name, overwrite)
        found = list(islice(clips, 2))
        if len(found) != 1:
            raise ConfigError(f"{output} can hold exactly one clip. For several, give a folder as the output.")
        write_wav(output, found[0].audio, found[0].sampling_rate, overwrite=overwrite)
        return 1

    if output.suffix.lower() in AUDIO_SUFFIXES:
        raise ConfigError(f"Speech is written as WAV, not as {output.suffix}. Give a .wav file or a folder as output.")

    table, earlier = output / _TABLE, _earlier_clips(output)
    # Another corpus's table or audio would be read as a part of this one.
    refuse_to_replace(output.glob("metadata.*"), lambda path: path == table and bool(earlier), overwrite)
    audio = (path for path in output.glob("*") if path.suffix.lower() in AUDIO_SUFFIXES)
    refuse_to_replace(audio, bears_our_name, overwrite)
    ids: set[str] = set()
    with writing_in(output):
        for clip in clips:
            if not ids:
                for path in [table, *earlier]:
                    path.unlink(missing_ok=True)
            check_new_id(clip.id, ids)
            name = f"{file_stem(clip.id)}.wav"
            write_wav(output / name, clip.audio, clip.sampling_rate, overwrite=overwrite)
            details = {key: value for key, value in clip.details.items() if value is not None}
            with table.open("ab") as rows:
                rows.write(json_line({"file_name": name, "text": clip.text, **details}))
    if not ids:
        raise DataError(f"There are no clips, so nothing was written to {output}. Check the inputs.")
    return len(ids)


def _earlier_clips(folder: Path) -> list[Path]:
    """The files that the folder's table lists, if that is an earlier output, and else none."""
    try:
        with (folder / _TABLE).open("rb") as rows:
            paths = [folder / json.loads(row)["file_name"] for row in rows]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    present = [path for path in paths if path.exists()]
    return present if all(path.parent == folder and bears_our_name(path) for path in present) else []
