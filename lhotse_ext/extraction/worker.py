"""The one function that every launcher runs: cuts in, committed shards out."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

import numpy as np
import torch

from lhotse_ext.errors import DataError
from lhotse_ext.extraction.pace import Pace
from lhotse_ext.extraction.reading import Audio, Item, read_ahead
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.store.job import Job
from lhotse_ext.store.shards import ShardWriter

_COMMIT_SECONDS = 50  # With the batch in hand, a kill then loses about a minute.
_BATCH_SECONDS = 5
_LARGEST_BATCH = 600  # Seconds of audio.

_log = logging.getLogger(__name__)

#: The reason why a cut could not be extracted, by its key.
Failures = dict[str, str]
_Batch = list[tuple[Item, Audio]]
_Arrays = list[tuple[str, str, np.ndarray]]  # Field, key, array.


class Worker:
    """Reads, computes and writes at the same time: models on the calling thread, the rest on others.

    :param batch_duration: the most seconds of audio given to a model at once, unless one clip is longer.
    """

    def __init__(self, job: Job, extractors: Mapping[str, ModelExtractor], batch_duration: float | None) -> None:
        self._job = job
        self._extractors = extractors
        self._pace = Pace(_BATCH_SECONDS, first=10, most=batch_duration or _LARGEST_BATCH)

    def run(self, items: Iterable[Item], advance: Callable[[float], None] = lambda seconds: None) -> Failures:
        """Extract ``items``. What is finished is committed, also when an exception ends the call.

        :param advance: told the seconds of audio that have just been dealt with.
        """
        failures: Failures = {}
        rates = {field: extractor.sampling_rate for field, extractor in self._extractors.items()}
        batch: _Batch = []
        seconds = 0.0

        def flush() -> None:
            nonlocal seconds
            began = time.monotonic()
            for field in self._extractors:
                output.write(self._encode(field, [each for each in batch if field in each[0].fields], failures))
            self._pace.record(seconds, time.monotonic() - began)
            advance(seconds)
            batch.clear()
            seconds = 0

        with (
            closing(_Output(self._job, self._extractors)) as output,
            closing(read_ahead(self._job, items, rates)) as clips,
        ):
            for item, audio in clips:
                if isinstance(audio, DataError):
                    failures[item.key] = str(audio)
                    advance(item.cut.duration)
                    continue
                if batch and seconds + item.cut.duration > self._pace.audio_seconds:
                    flush()
                batch.append((item, audio))
                seconds += item.cut.duration
                if seconds >= self._pace.audio_seconds:  # A long clip must not wait in memory for the next.
                    del audio
                    flush()
            if batch:
                flush()
        return failures

    def _encode(self, field: str, batch: _Batch, failures: Failures) -> _Arrays:
        """A batch that fails is halved, until it fits in memory or the clip at fault is alone."""
        if not batch:
            return []
        extractor = self._extractors[field]
        rate = extractor.sampling_rate
        try:
            arrays = extractor.encode_batch([audio[rate] for _, audio in batch], rate, stored=True)
            return [(field, item.key, array) for (item, _), array in zip(batch, arrays, strict=True)]
        except DataError as error:
            reason = str(error)
        except torch.cuda.OutOfMemoryError:
            reason = "The device ran out of memory on this cut alone. Free some, or use a smaller model."
            if len(batch) > 1:
                self._pace.limit(sum(item.cut.duration for item, _ in batch) / 2)
                _log.warning("Out of memory in %s. Going on with batches of %.0f s.", field, self._pace.audio_seconds)
        # Only here, outside the handlers, has the traceback let go of the failed batch's tensors.
        if len(batch) == 1:
            failures[batch[0][0].key] = f"{field}: {reason}"
            return []
        half = len(batch) // 2
        return self._encode(field, batch[:half], failures) + self._encode(field, batch[half:], failures)


class _Output:
    """Writes on a thread of its own, where Ctrl-C cannot interrupt a commit."""

    def __init__(self, job: Job, fields: Iterable[str]) -> None:
        self._writers = {field: ShardWriter(job.shard_folder(field)) for field in fields}
        self._thread = ThreadPoolExecutor(1, "lhotse-ext-writer")
        self._writing: Future[None] | None = None
        self._committed_at = time.monotonic()

    def write(self, arrays: _Arrays) -> None:
        """Waits for the last write first, which bounds memory and raises that write's error."""
        self._wait()
        self._writing = self._thread.submit(self._add, arrays)

    def close(self) -> None:
        last_commit = self._thread.submit(self._commit)
        self._thread.shutdown()
        self._wait()
        last_commit.result()

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _add(self, arrays: _Arrays) -> None:
        for field, key, array in arrays:
            self._writers[field].add(key, array)
        if time.monotonic() - self._committed_at >= _COMMIT_SECONDS:
            self._commit()

    def _commit(self) -> None:
        for writer in self._writers.values():
            writer.commit()
        self._committed_at = time.monotonic()
