"""Copying a cut's arrays and audio into a dataset's folder, and pointing its row at the copies."""

import io
import math
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import Recording
from lhotse.array import Array, TemporalArray
from lhotse.cut import Cut, MixedCut, PaddingCut
from lhotse.cut.data import DataCut
from lhotse.serialization import open_best
from lhotse.utils import fastcopy
from xxhash import xxh3_128

from lhotse_ext.audio.commands import refuse_commands, run_command
from lhotse_ext.audio.cut_audio import read_blocks
from lhotse_ext.audio.spans import open_span
from lhotse_ext.audio.tars import OFFSET_KEY
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import check_unchanged, is_local
from lhotse_ext.files import replacing
from lhotse_ext.reshaping.merge_ledger import Ledger
from lhotse_ext.store.fields import arrays_of, check_field, load_whole
from lhotse_ext.store.folder import copied_audio_folder, shard_folder
from lhotse_ext.store.freshness import PresentAudio, digests_behind
from lhotse_ext.store.keys import RECORD, is_among, record_digests, records_with, stamp_of
from lhotse_ext.store.manifests import UNREADABLE, Row, local_file, stored_fields
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.store.shards import ShardWriter, ready_made_shard, shard_contents

_BLOCK_BYTES = 1 << 20
_CHECKED_SECONDS = 0.2


def tracks_of(cut: Cut, row: Row) -> Iterator[tuple[DataCut, Row]]:
    """The plain cuts that a cut is made of, each with its part of the cut's row."""
    if isinstance(cut, MixedCut):
        for track, entry in zip(cut.tracks, row["tracks"], strict=True):
            yield from tracks_of(track.cut, entry["cut"])
    elif not isinstance(cut, PaddingCut):
        yield cut, row


def digests_of_fields(cut: DataCut, names: Iterable[str]) -> dict[str, str]:
    """The digest of the cut's samples for each of these fields that is proven to come from them.

    :raises DataError: one is stale or lost.
    """
    audio, arrays, digests = PresentAudio(cut), arrays_of(cut), {}
    for name in names:
        check_field(cut, name)
        if not is_local(cut):
            continue
        if digest := audio.digest_if_it_made(arrays[name]):
            digests[name] = digest
        else:
            check_unchanged(cut, name)
    return digests


class ArrayCopier:
    """Copies each array once. What an earlier run has committed is not written again."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self._folder, self._ledger = folder, ledger
        self._writers: dict[Path, ShardWriter] = {}
        self._digests = bytearray()

    def copy_fields(self, cut: DataCut, row: Row, digests: dict[str, str]) -> None:
        """Store the fields of a plain cut where ``extract`` looks for them. The row's audio is in its final place.

        :param digests: what :func:`digests_of_fields` has given.
        """
        key = stamp_of({"type": ""} | row, self._folder, time.time_ns()).key if digests else None
        for name, entry in stored_fields(row).items():
            if not is_extracted(cut, name):
                continue
            shards = shard_folder(self._folder, name, Provenance.of(cut, name).entries)
            # Without proof, the key is not the cut's. Then its digest alone can lead a later extraction to the array.
            known = [digests[name]] if name in digests else digests_behind(arrays_of(cut)[name])
            self._copy(entry, f"Its field {name!r}", shards, key if name in digests else None)
            self._digests += bytes.fromhex("".join(entry["storage_key"] + digest for digest in known))

    def copy_rest(self, row: Row) -> None:
        """Store a row's other arrays, such as imported codes and Lhotse's ``features``."""
        for entry in _dicts_with("storage_key", row):
            if Path(entry.get("storage_path") or "").parent not in self._writers:
                self._copy(entry, "One of its arrays", ready_made_shard(self._folder, "any").parent, None)

    def close(self) -> None:
        with ExitStack() as stack:
            for writer in self._writers.values():
                stack.callback(writer.commit)
        records = np.frombuffer(self._digests, RECORD)
        known = records_with(self._folder, "key", records["key"])
        record_digests(self._folder, records[~is_among(records["key"], known["key"])] if len(known) else records)

    def _copy(self, entry: Row, label: str, shards: Path, key: str | None) -> None:
        """:param key: without one, the array is stored under a digest of its values."""
        if shards not in self._writers:
            shards.mkdir(parents=True, exist_ok=True)
            self._writers[shards] = ShardWriter(shards)
            for path, shapes in shard_contents(shards):
                for each in shapes:
                    self._ledger.note(path.name, shards.name, each)
        values = None
        if key is None:  # The windows of a long cut all have its array, which is read for the first alone.
            origin = "array", _name_of([ascii([entry.get("storage_path"), entry["storage_key"]]).encode()])
            if (key := self._ledger.recall(*origin)) is None:
                values = _load(entry, label)
                key = _name_of([f"{values.dtype} {values.shape}".encode(), np.ascontiguousarray(values).data])
                self._ledger.note(key, *origin)
        if (name := self._ledger.recall(shards.name, key)) is None:
            name = self._writers[shards].add(key, _load(entry, label) if values is None else values).name
            self._ledger.note(name, shards.name, key)
        entry |= {"storage_type": "numpy_hdf5", "storage_path": str(shards / name), "storage_key": key}


def is_extracted(cut: DataCut, name: str) -> bool:
    """Whether ``extract`` made a field from audio. Arrays that were imported do not describe any."""
    return "audio" in cut.custom[f"{name}_info"]


def _load(entry: Row, label: str) -> np.ndarray:
    try:
        shape = entry["shape"] if "shape" in entry else [entry["num_frames"], entry["num_features"]]
        values = load_whole(
            Array(entry["storage_type"], entry.get("storage_path", ""), entry["storage_key"], shape), label
        )
    except (DataError, ConfigError):
        raise
    except ImportError as error:
        raise ConfigError(f"Lhotse needs another package to read {entry['storage_type']}: {error}") from error
    except (*UNREADABLE, RuntimeError) as error:
        raise DataError(f"{label} cannot be read ({error!r:.200}). Restore it, or take it off the cut.") from error
    if not (values.ndim and values.size and values.dtype.kind in "biuf"):
        raise DataError(f"{label} is empty or holds no numbers. Take it off the cut.")
    return values


class AudioCopier:
    """Copies each file once, byte for byte, under a digest of its content. A tar's members become files.

    Where the cuts need little of a long recording, each gets an *excerpt* instead: a file of exactly its own samples.

    :param with_audio: without this, only audio that is in memory is written.
    """

    def __init__(self, folder: Path, ledger: Ledger, with_audio: bool) -> None:
        self._folder, self._ledger, self._with_audio = copied_audio_folder(folder), ledger, with_audio
        #: A file that the cuts still need outside the folder, if there is any.
        self.left_outside: str | None = None
        #: One such file from each folder of mixes, which their datasets must not delete as unused.
        self.mixes: dict[Path, str] = {}

    def foresee(self, cut: DataCut) -> None:
        """Count how much of its recording a plain cut needs. Every cut is counted before any is copied."""
        for source in cut.recording.sources if self._with_audio and cut.has_recording else ():
            if isinstance(source.source, str):
                seconds = cut.duration if _can_be_excerpted(cut) else math.inf
                self._ledger.note(
                    seconds + (self._ledger.recall("needed", source.source) or 0), "needed", source.source
                )

    def copy(self, cut: Cut, row: Row) -> None:
        """:raises DataError: some of the cut's audio is missing or damaged."""
        offsets: dict[int, int | None] = {}
        if self._with_audio:
            refuse_commands(row)
            for track, entry in tracks_of(cut, row):
                offset = (entry.get("custom") or {}).pop(OFFSET_KEY, None)
                offsets |= {id(source): offset for source in _dicts_with("source", entry.get("recording") or {})}
                if is_local(track):  # Whatever is not the audio that the cut describes stays out of the folder.
                    next(read_blocks(fastcopy(track, duration=min(track.duration, _CHECKED_SECONDS))))
                if self._is_little_needed(track, offset):
                    self._excerpt(track, entry)
        for source in _dicts_with("source", row):
            kind, place = source.get("type"), source["source"]
            if "channels" not in source or str(kind == "file" and place).startswith(f"{self._folder}{os.sep}"):
                continue
            if self._with_audio or kind == "memory":
                source |= {"type": "file", "source": self._copy_source(kind, place, offsets.get(id(source)))}
            elif local_file(kind, place):
                source["source"] = self.left_outside = str(path := Path(place).absolute())
                if path.parent.parent.name == "mixes":
                    self.mixes[path.parent.parent] = str(path)

    def _copy_source(self, kind: Any, source: Any, offset: int | None) -> str:
        if kind == "memory":
            return self._store(source)
        if (name := self._ledger.recall("audio", source)) is None:
            name = os.fsencode(
                self._store(source, offset) if local_file(kind, source) else self._store(_fetch(kind, source))
            )
            self._ledger.note(name, "audio", source)
        return os.fsdecode(name)

    def _store(self, source: str | bytes, offset: int | None = None, name: str | None = None) -> str:
        """:param name: what to call the copy, if not by its content."""
        name = name or _name_of(_blocks(source, offset))
        path = self._folder / name[:2] / f"{name}{_suffix(source)}"
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch, scratch.open("wb") as file:
                file.writelines(_blocks(source, offset))
        return str(path)

    def _is_little_needed(self, cut: DataCut, offset: int | None) -> bool:
        """Whether the cuts need under half of the recording, and their excerpts would be smaller even as floats."""
        if not cut.has_recording or not is_local(cut) or not isinstance(source := cut.recording.sources[0].source, str):
            return False
        seconds = self._ledger.recall("needed", source)
        if 2 * seconds >= cut.recording.duration:
            return False
        with open_span(source, offset) as span:
            return 4 * seconds * cut.sampling_rate * cut.num_channels < span.size

    def _excerpt(self, cut: DataCut, row: Row) -> None:
        """Give the row a recording that starts where the cut does. Its samples are the same, so its arrays hold."""
        samples, rate = np.concatenate(list(read_blocks(cut)), axis=1), cut.sampling_rate
        if samples.shape[1] != cut.num_samples:  # The file ends a little before the cut does.
            return
        name = _name_of([f"{rate} {len(samples)}".encode(), np.ascontiguousarray(samples).data])
        wanted = cut.channel if isinstance(cut.channel, list) else [cut.channel]
        channels = [channel for channel in cut.recording.sources[0].channels if channel in wanted]
        source = {"type": "file", "channels": channels, "source": self._store(_lossless(samples, rate), name=name)}
        size = {"sampling_rate": rate, "num_samples": cut.num_samples, "duration": cut.duration}
        row |= {"start": 0, "recording": {"id": cut.id, "sources": [source], **size, "channel_ids": channels}}
        custom = row["custom"] = {"excerpt_of": {"recording": cut.recording.id, "start": cut.start}} | (
            row.get("custom") or {}
        )
        # What counts its time from the start of the recording:
        for timed in _dicts_with("frame_shift", [row.get("features"), custom]):
            if "start" in timed:
                timed["start"] = 0
        for audio in _dicts_with("recording_duration", custom):
            audio["recording_duration"] = cut.duration
        for supervision, entry in zip(cut.supervisions, row["supervisions"], strict=True):
            for kind, items in (supervision.alignment or {}).items():
                entry["alignment"][kind] = [item.with_offset(-cut.start).serialize() for item in items]


def _can_be_excerpted(cut: DataCut) -> bool:
    """Nothing else on the cut may need the recording's time before its start."""
    values = [cut.features, *(cut.custom or {}).values()]
    starts = [each.start for each in values if each is cut.features is not None or isinstance(each, TemporalArray)]
    is_plain = len(cut.recording.sources) == 1 and not cut.recording.transforms and not cut.recording.has_video
    has_other_audio = any(isinstance(each, Recording) for each in values)
    return is_plain and not has_other_audio and all(abs(start - cut.start) < 1e-6 for start in starts)


def _lossless(samples: np.ndarray, rate: int) -> bytes:
    """``(channels, samples)`` as FLAC if that can hold every bit of them, and otherwise as a WAV file of floats."""
    file, fits = io.BytesIO(), len(samples) <= 8 and rate < 1 << 16 and -1 <= samples.min() <= samples.max() < 1
    if bits := next((bits for bits in (16, 24) if fits and not (samples * 2 ** (bits - 1) % 1).any()), None):
        soundfile.write(file, (samples.T * 2**31).astype(np.int32), rate, f"PCM_{bits}", format="FLAC")
    else:
        soundfile.write(file, samples.T, rate, "FLOAT", format="WAV")
    return file.getvalue()


def _fetch(kind: Any, source: str) -> bytes:
    if kind == "command":
        return run_command(source)
    if kind != "url":
        raise DataError("It has only a placeholder for its audio. Merge it without --with-audio.")
    try:
        with open_best(source, "rb") as file:
            return file.read()
    except Exception as error:  # Each kind of storage has errors of its own.
        raise DataError(f"Its audio cannot be fetched ({type(error).__name__}). Check its URL.") from error


def _blocks(source: str | bytes, offset: int | None) -> Iterator[bytes]:
    with open_span(source, offset) as span:
        for start in range(0, span.size, _BLOCK_BYTES):
            yield span.read(start, _BLOCK_BYTES)


def _suffix(source: str | bytes) -> str:
    """Lhotse chooses a decoder by it."""
    if isinstance(source, str):
        return suffix if re.fullmatch(r"\.\w{1,8}", suffix := Path(source).suffix, re.ASCII) else ""
    try:
        return f".{soundfile.info(io.BytesIO(source)).format.lower()}"
    except soundfile.SoundFileError as error:
        raise DataError("Its audio is in no format that can be read. Convert it to WAV or FLAC.") from error


def _name_of(blocks: Iterable[Any]) -> str:
    digest = xxh3_128()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()[:24]


def _dicts_with(key: str, value: Any) -> Iterator[Row]:
    """The dicts that have ``key``, at any depth of a row. Word times hold none, and are many."""
    waiting = [value]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            if key in part:
                yield part
            waiting += [each for name, each in part.items() if isinstance(each, dict | list) and name != "alignment"]
        elif isinstance(part, list):
            waiting += part
