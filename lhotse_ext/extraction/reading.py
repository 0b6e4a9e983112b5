"""Decoding and resampling audio on threads, a bounded way ahead of the models."""

from collections import deque
from collections.abc import Generator, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import soundfile
import torch
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from lhotse_ext.audio.reading import read_cut
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import replacing
from lhotse_ext.store.job import Job
from lhotse_ext.store.keys import rendered_path

_AHEAD_SECONDS = 900  # 144 MB at Whisper's and SNAC's rates together.
_AHEAD_CLIPS = 256
_MOST_THREADS = 8

#: A clip at each rate that is needed.
Audio = dict[int, np.ndarray]


@dataclass(frozen=True)
class Item:
    """A cut, its key, and the fields that it still lacks."""

    cut: Cut
    key: str
    fields: tuple[str, ...]


def read_ahead(
    job: Job, items: Iterable[Item], rates: Mapping[str, int]
) -> Generator[tuple[Item, Audio | DataError], None, None]:
    """Each item in order, with its audio or with the reason why there is none.

    :param rates: the sampling rate that each field needs.
    """
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS), "lhotse-ext-reader")
    queue: deque[tuple[Item, Future[Audio | DataError]]] = deque()
    seconds = 0.0
    try:
        for item in items:
            seconds += item.cut.duration
            while queue and (seconds > _AHEAD_SECONDS or len(queue) >= _AHEAD_CLIPS):
                seconds -= queue[0][0].cut.duration
                yield queue[0][0], queue.popleft()[1].result()
            queue.append((item, pool.submit(_read, job, item, {rates[field] for field in item.fields})))
        while queue:
            yield queue[0][0], queue.popleft()[1].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def needs_rendering(cut: Cut) -> bool:
    """Lhotse cannot attach an array to the whole of a mixed or padded cut, so its audio is written as a file."""
    return not isinstance(cut, DataCut)


def _read(job: Job, item: Item, rates: set[int]) -> Audio | DataError:
    cut = item.cut
    render = needs_rendering(cut) and cut.has_recording
    try:
        audio = read_cut(cut, rates | {cut.sampling_rate} if render else rates)
    except DataError as error:
        return error
    except ConfigError:
        raise
    except Exception as error:  # Not the audio's fault, so the run ends instead of rejecting cut after cut.
        raise DataError(f"Reading cut {cut.id!r} failed with {error!r}. Finished cuts are kept: run again.") from error
    if render:
        path = rendered_path(job.folder, item.key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            soundfile.write(scratch, audio[cut.sampling_rate], cut.sampling_rate, "FLOAT", format="WAV")
    return audio
