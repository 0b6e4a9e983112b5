"""Clips as files on disk, for ``extract`` to read."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile
from lhotse import AudioSource, CutSet, Recording

from benchmarks.gpu.trial import Trial

RATE = 48000
#: Each format's suffix, and its container and codec as soundfile names them.
FORMATS = {"FLAC": ("flac", "FLAC", "PCM_16"), "Opus": ("opus", "OGG", "OPUS")}


def new_path(trial: Trial) -> Path:
    """A path in the trial's folder that nothing has yet."""
    return Path(tempfile.mkdtemp(dir=trial.scratch)) / "new"


def write_corpus(trial: Trial, count: int, audio_format: str = "FLAC") -> CutSet:
    """``count`` new clips, a file each."""
    folder, (suffix, container, codec) = new_path(trial), FORMATS[audio_format]
    folder.mkdir()

    def write(number: int, clip: np.ndarray) -> Recording:
        path = folder / f"clip{number}.{suffix}"
        soundfile.write(path, clip, RATE, codec, format=container)
        return Recording(path.stem, [AudioSource("file", [0], str(path))], RATE, len(clip), len(clip) / RATE)

    with ThreadPoolExecutor() as pool:
        recordings = list(pool.map(write, range(count), trial.clips(RATE, count)))
    return CutSet.from_cuts(recording.to_cut() for recording in recordings)
