"""The one function that every launcher runs: cuts in, committed shards out.

Audio is decoded on threads, a bounded way ahead of the models, and the arrays are written on another thread.
"""

import dataclasses
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import soundfile
from lhotse.cut import Cut

from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extraction.job import Job
from lhotse_ext.extraction.taking_over import carried_arrays
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.extractors.stock import StockExtractor
from lhotse_ext.files import replacing
from lhotse_ext.models.devices import is_out_of_memory, usable_cores
from lhotse_ext.store.keys import RECORD, SampleDigest, Stamp, needs_rendering, record_digests, rendered_path
from lhotse_ext.store.shards import ShardWriter, StoredSamples

_COMMIT_SECONDS = 50  # With the batch in hand, a kill then loses about a minute.
_COMMIT_CLIPS = 10_000  # Their digests wait in memory, and clips that need no model come fast.
_BATCH_SECONDS = 5
_LARGEST_BATCH = 600  # Seconds of audio.
_AHEAD_SECONDS = 900  # 144 MB at Whisper's and SNAC's rates together.
_AHEAD_CLIPS = 256
_GROUP_SECONDS, _GROUP_CLIPS = 60, 16
_MOST_THREADS = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    """A cut, its stamp, and the fields that it still lacks.

    :param undigested: the key of arrays that are this cut's, and that are to get the digest of its samples.
    """

    cut: Cut
    stamp: Stamp
    fields: tuple[str, ...]
    undigested: str | None = None

    @property
    def key(self) -> str:
        return self.stamp.key


@dataclass(frozen=True)
class Clip:
    """An item's audio.

    :param samples: the audio at each rate that is needed.
    :param digest: a digest of the samples at the cut's own rate.
    :param carried: by field, the arrays that the cut came with and that are still right. They need no samples.
    """

    samples: dict[int, np.ndarray]
    digest: str
    carried: dict[str, np.ndarray]


@dataclass
class WorkerOutcome:
    """The results that are not arrays. Tasks send them back.

    :param failures: the reason why a cut could not be extracted, by its key.
    :param recognised: the keys whose samples turned out to have all their arrays already, as bytes end to end.
    :param taken_over: likewise, those whose cuts came with all the arrays that they lacked.
    :param devices: what the models ran on.
    """

    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    recognised: bytearray = dataclasses.field(default_factory=bytearray)
    taken_over: bytearray = dataclasses.field(default_factory=bytearray)
    devices: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "WorkerOutcome") -> None:
        self.failures |= other.failures
        self.recognised += other.recognised
        self.taken_over += other.taken_over
        self.devices |= other.devices


Extractors = Mapping[str, ModelExtractor | StockExtractor]
_Batch = list[tuple[Item, Clip]]
_Arrays = list[tuple[str, str, np.ndarray]]  # Each is a field, a key and the array.


class Worker:
    """Reads, computes and writes at the same time: models on the calling thread, the rest on others.

    :param batch_duration: the most seconds of audio given to a model at once, unless one clip is longer.
    """

    def __init__(self, job: Job, extractors: Extractors, batch_duration: float | None) -> None:
        self._job = job
        self._extractors = extractors
        self._rates = {field: extractor.sampling_rate for field, extractor in extractors.items()}
        self._stored = {field: StoredSamples(job.shard_folder(field)) for field in extractors}
        self._pace = Pace(_BATCH_SECONDS, first=10, most=batch_duration or _LARGEST_BATCH)

    def run(self, items: Iterable[Item], advance: Callable[[float], None] = lambda seconds: None) -> WorkerOutcome:
        """Extract ``items``. What is finished is committed, also when an exception ends the call.

        :param advance: is told the seconds of audio that have just been dealt with.
        """
        outcome = WorkerOutcome()
        batch: _Batch = []
        seconds = 0.0

        def flush() -> None:
            nonlocal seconds
            began = time.monotonic()
            for field in self._extractors:
                output.write(self._encode_field(field, batch, outcome))
            self._pace.record(seconds, time.monotonic() - began)
            advance(seconds)
            batch.clear()
            seconds = 0

        with (
            closing(_Output(self._job, self._extractors)) as output,
            closing(_read_ahead(self._job, items, self._rates)) as clips,
        ):
            for given, clip in clips:
                if isinstance(clip, DataError):
                    outcome.failures[given.key] = str(clip)
                    advance(given.cut.duration)
                    continue
                for key in filter(None, (given.undigested, given.key)):
                    output.note_digest(key, clip.digest)
                item = _take_over(self._still_to_do(given, clip, outcome), clip, output, outcome)
                if not item.fields:
                    advance(item.cut.duration)
                    continue
                if batch and seconds + item.cut.duration > self._pace.audio_seconds:
                    flush()
                batch.append((item, clip))
                seconds += item.cut.duration
                if seconds >= self._pace.audio_seconds:  # A long clip must not wait in memory for the next.
                    del clip
                    flush()
            if batch:
                flush()
        return outcome

    def _still_to_do(self, item: Item, clip: Clip, outcome: WorkerOutcome) -> Item:
        """``item`` without the fields that are stored already for the same samples, as after a corpus was copied."""
        known = list(filter(None, (clip.digest, item.undigested)))
        fields = tuple(name for name in item.fields if not any(each in self._stored[name] for each in known))
        if not fields:
            outcome.recognised += bytes.fromhex(item.key)
        return replace(item, fields=fields)

    def _encode_field(self, field: str, batch: _Batch, outcome: WorkerOutcome) -> _Arrays:
        by_rate: dict[int, _Batch] = {}
        for item, clip in batch:
            if field in item.fields:
                by_rate.setdefault(self._rates[field] or item.cut.sampling_rate, []).append((item, clip))
        arrays = []
        for rate, clips in by_rate.items():
            arrays += self._encode(field, rate, clips, outcome.failures)
            outcome.devices.add(str(self._extractors[field].device))
        return arrays

    def _encode(self, field: str, rate: int, batch: _Batch, failures: dict[str, str]) -> _Arrays:
        """A batch that fails is halved, until it fits in memory or the clip at fault is alone."""
        try:
            arrays = self._extractors[field].encode_batch([clip.samples[rate] for _, clip in batch], rate, stored=True)
            return [(field, item.key, array) for (item, _), array in zip(batch, arrays, strict=True)]
        except DataError as error:
            reason = str(error)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            reason = "The device ran out of memory on this cut alone. Free some, or split the cut into shorter ones."
            if len(batch) > 1:
                self._pace.limit(sum(item.cut.duration for item, _ in batch) / 2)
                _log.warning("Out of memory in %s. Going on with batches of %.0f s.", field, self._pace.audio_seconds)
        # Only here, outside the handlers, has the traceback let go of the failed batch's tensors.
        if len(batch) == 1:
            failures[batch[0][0].key] = f"{field}: {reason}"
            return []
        half = len(batch) // 2
        return self._encode(field, rate, batch[:half], failures) + self._encode(field, rate, batch[half:], failures)


def _take_over(item: Item, clip: Clip, output: "_Output", outcome: WorkerOutcome) -> Item:
    """Write the arrays that the cut came with, and give ``item`` without their fields."""
    if not (arrays := [(field, item.key, clip.carried[field]) for field in item.fields if field in clip.carried]):
        return item
    output.write(arrays)
    if len(arrays) == len(item.fields):
        outcome.taken_over += bytes.fromhex(item.key)
    return replace(item, fields=tuple(field for field in item.fields if field not in clip.carried))


def _read_ahead(
    job: Job, items: Iterable[Item], rates: Mapping[str, int | None]
) -> Generator[tuple[Item, Clip | DataError], None, None]:
    """Each item in order, with its audio or with the reason why there is none.

    :param rates: the sampling rate that each field needs. None stands for each cut's own.
    """
    # torch's own count of threads is no guide: torchrun and Dask set it to 1.
    pool = ThreadPoolExecutor(min(usable_cores(), _MOST_THREADS), "lhotse-ext-reader")
    queue: deque[tuple[list[Item], Future[deque[Clip | DataError]]]] = deque()

    def oldest() -> Iterator[tuple[Item, Clip | DataError]]:
        group, future = queue.popleft()
        return ((item, future.result().popleft()) for item in group)

    try:
        for group in _groups(items):
            while queue and _is_too_much([*chain.from_iterable(each for each, _ in queue), *group]):
                yield from oldest()
            queue.append((group, pool.submit(deque, (_read(job, item, rates) for item in group))))
        while queue:
            yield from oldest()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _groups(items: Iterable[Item]) -> Iterator[list[Item]]:
    """Short clips are read a few at a time, which spares the threads many turns. The first get a thread each."""
    group: list[Item] = []
    for number, item in enumerate(items):
        is_full = len(group) > min(number // _MOST_THREADS, _GROUP_CLIPS - 1)
        if is_full or (group and sum(each.cut.duration for each in (*group, item)) > _GROUP_SECONDS):
            yield group
            group = []
        group.append(item)
    if group:
        yield group


def _is_too_much(items: list[Item]) -> bool:
    return len(items) > _AHEAD_CLIPS or sum(item.cut.duration for item in items) > _AHEAD_SECONDS


def _read(job: Job, item: Item, rates: Mapping[str, int | None]) -> Clip | DataError:
    cut = item.cut
    carried, known_digest = carried_arrays(cut, job, item.fields)
    if known_digest and len(carried) == len(item.fields):
        return Clip({}, known_digest, carried)
    own_rate = cut.sampling_rate if cut.has_recording else 0  # Without a recording, read_cut gives the reason.
    needed = {rates[field] or own_rate for field in item.fields if field not in carried}
    if needs_rendering(cut):
        needed.add(own_rate)
    digest = SampleDigest(own_rate)
    try:
        samples = read_cut(cut, needed, on_block=digest.add)
    except DataError as error:
        return error
    except ConfigError:
        raise
    except Exception as error:  # This is not the audio's fault, so the run ends instead of rejecting cut after cut.
        raise DataError(f"Reading cut {cut.id!r} failed with {error!r}. Finished cuts are kept: run again.") from error
    if needs_rendering(cut):
        path = rendered_path(job.folder, item.stamp.base)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            soundfile.write(scratch, samples[own_rate], own_rate, "FLOAT", format="WAV")
    return Clip(samples, str(digest), carried)


class _Output:
    """Writes on a thread of its own, where Ctrl-C cannot interrupt a commit."""

    def __init__(self, job: Job, fields: Iterable[str]) -> None:
        self._folder = job.folder
        self._digests = bytearray()
        self._writers = {field: ShardWriter(job.shard_folder(field)) for field in fields}
        self._thread = ThreadPoolExecutor(1, "lhotse-ext-writer")
        self._writing: Future[None] | None = None
        self._committed_at = time.monotonic()

    def note_digest(self, key: str, digest: str) -> None:
        self._digests += bytes.fromhex(key + digest)
        if self._is_commit_due():  # All clips may be recognised, for hours.
            self.write([])

    def write(self, arrays: _Arrays) -> None:
        """Wait for the last write, and begin this one. Waiting bounds memory and raises that write's error."""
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
        if self._is_commit_due():
            self._commit()

    def _is_commit_due(self) -> bool:
        has_many = len(self._digests) >= _COMMIT_CLIPS * RECORD.itemsize
        return has_many or time.monotonic() - self._committed_at >= _COMMIT_SECONDS

    def _commit(self) -> None:
        records = self._digests[:]
        del self._digests[: len(records)]  # The calling thread may be adding more.
        with ExitStack() as afterwards:  # No shard stays open, whatever fails.
            for writer in self._writers.values():
                afterwards.callback(writer.commit)
            record_digests(self._folder, np.frombuffer(records, RECORD))
        self._committed_at = time.monotonic()


class Pace:
    """Estimates how much audio takes about ``target`` seconds to process, from how long the last unit of work took.

    :param first: the estimate before anything was timed, in seconds of audio.
    :param most: the estimate never goes above this.
    """

    def __init__(self, target: float, first: float, most: float = math.inf) -> None:
        self.audio_seconds = min(first, most)
        self._target = target
        self._most = most

    def record(self, audio_seconds: float, elapsed: float) -> None:
        """Take a finished unit into account. The estimate grows at most fourfold at a time."""
        fitting = audio_seconds * self._target / max(elapsed, 1e-3)
        self.audio_seconds = min(fitting, 4 * self.audio_seconds, self._most)

    def limit(self, audio_seconds: float) -> None:
        """Never go above ``audio_seconds`` again."""
        self._most = min(self._most, audio_seconds)
        self.audio_seconds = min(self.audio_seconds, self._most)
