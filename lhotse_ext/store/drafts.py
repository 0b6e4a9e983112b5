"""Writing a part's cuts with their arrays attached, in pieces that survive an interruption.

Each piece is a gzip member, so that the pieces put end to end are the manifest.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np
from lhotse import AudioSource, MonoCut, Recording
from lhotse.array import TemporalArray
from lhotse.cut import Cut
from lhotse.utils import fastcopy
from xxhash import xxh3_128

from lhotse_ext.errors import DataError
from lhotse_ext.files import compressing, plain_json_line, replacing
from lhotse_ext.store.fields import audio_summary, field_entries
from lhotse_ext.store.folder import written_folder
from lhotse_ext.store.inputs import Input
from lhotse_ext.store.job import Job
from lhotse_ext.store.kept import is_kept
from lhotse_ext.store.keys import audio_key, needs_rendering, rendered_path, unpack_key
from lhotse_ext.store.lookup import Locations
from lhotse_ext.store.rows import Row, id_of, row_of, row_or_cut, stored_fields

_PIECE_CUTS = 20_000  # About a second of work.


@dataclass
class Drafts:
    """Everything that decides the manifests. The arrays have one element for each cut of the input.

    :param locations: where each of the job's fields is stored.
    :param included: a mask of the cuts that were not rejected.
    :param own: a mask of the cuts whose keys this process worked out. Those that come from a CutSet are checked
        against their keys, because a lazy CutSet may give other cuts each time.
    :ivar in_memory: how many cuts had data in memory, which a manifest cannot hold.
    """

    job: Job
    cuts: Input
    keys: np.ndarray
    locations: dict[str, Locations]
    included: np.ndarray
    own: np.ndarray
    in_memory: int = 0

    def write(self, part: str, path: Path, advance: Callable[[int], object]) -> None:
        """Write the manifest of ``part`` to ``path``, and tell ``advance`` the number of cuts after each piece."""
        numbers = self.cuts.numbers[part]
        total = int(self.included[numbers.start : numbers.stop].sum())
        entries = self.cuts.read(lambda entry: entry, self.included, part)
        with path.open("wb") as file:
            for first in range(0, max(total, 1), _PIECE_CUTS):
                saved = written_folder(self.job.folder) / f"{self._digest}-{numbers.start + first}.piece"
                is_last = first + _PIECE_CUTS >= total
                file.write(self._piece(entries, None) if is_last else self._piece(islice(entries, _PIECE_CUTS), saved))
                advance(min(_PIECE_CUTS, total - first))

    def remove_pieces(self) -> None:
        for path in written_folder(self.job.folder).glob("*.piece"):
            path.unlink(missing_ok=True)

    def comes_from_folder(self, part: str) -> bool:
        """Whether the input is this folder's own output, going by its first cut."""
        for _, cut in self.cuts.read(row_or_cut, self.included, part):
            if not isinstance(cut, dict) and (needs_rendering(cut) or cut.is_in_memory):
                return False
            arrays = stored_fields(cut if isinstance(cut, dict) else row_of(cut))
            shards = [Path(array["storage_path"]) for array in arrays.values()]
            return any(self.job.holds(shard) for shard in shards)
        return False

    @cached_property
    def _digest(self) -> str:
        """Names the pieces, so that only those of the very same manifests are used again."""
        digest = xxh3_128(repr([self.cuts.fingerprint, self.job.folder, self.job.fields]).encode())
        for values in (self.keys, self.included):
            digest.update(values.data)
        for each in self.locations.values():
            digest.update(repr([each.shards, each.shapes]).encode())
            digest.update(each.places.view(np.uint8).data)
        return digest.hexdigest()

    def _piece(self, entries: Iterator[tuple[int, bytes | Cut]], saved: Path | None) -> bytes:
        if saved and (content := _read_if_there(saved)):
            for _ in entries:
                pass
            return content
        buffer = io.BytesIO()
        with compressing(buffer) as stream:
            stream.writelines(self._lines(entries))
        if saved and self.cuts.manifests.keys() == self.cuts.numbers.keys():  # No later run could use a CutSet's.
            with replacing(saved) as scratch:
                scratch.write_bytes(buffer.getbuffer())
        return buffer.getvalue()

    def _lines(self, entries: Iterable[tuple[int, bytes | Cut]]) -> Iterator[bytes]:
        for number, entry in entries:
            cut = row_or_cut(entry)
            key = unpack_key(self.keys[number])
            if self._checked[number] and audio_key(cut, self.job.folder) != key:
                raise changed_meanwhile(id_of(cut))
            row = cut if isinstance(cut, dict) else self._row(cut, key)
            if not self._kept[number]:
                self._attach(row, number)
            yield plain_json_line(row)

    @cached_property
    def _kept(self) -> np.ndarray:
        return is_kept(self.keys)

    @cached_property
    def _checked(self) -> np.ndarray:
        return self.own & ~self._kept & ~self.cuts.from_manifests()

    def _row(self, cut: Cut, key: str) -> Row:
        if needs_rendering(cut):
            cut = _rendered(cut, rendered_path(self.job.folder, key))
        if cut.is_in_memory:
            self.in_memory += 1
            cut = cut.drop_in_memory_data()
        return row_of(cut)

    def _attach(self, row: Row, number: int) -> None:
        custom = row["custom"] = row.get("custom") or {}
        recording, channel = row["recording"], row["channel"]
        channels = len(channel) if isinstance(channel, list) else 1
        audio = audio_summary(recording["duration"], channels, recording.get("transforms"))
        for name, stored in self.locations.items():
            shard, shape, key = stored.places.item(number)
            if shard >= 0:
                array = stored.shards[shard], unpack_key(key), stored.shapes[shape]
                custom |= field_entries(name, *array, row["duration"], self.job.fields[name], row["start"])
                custom[f"{name}_info"]["audio"] = audio
            elif name in custom:
                raise DataError(
                    f"Cut {row['id']!r} would lose its field {name!r}: its audio has changed since that was "
                    "extracted. Run again with that field too. What was just computed is kept."
                )


def changed_meanwhile(cut_id: str) -> DataError:
    return DataError(
        f"Cut {cut_id!r} changed during the extraction. If its file was being written, run again. "
        "If the CutSet is random, as with lazy augmentation, pass cuts.to_eager()."
    )


def _read_if_there(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _rendered(cut: Cut, path: Path) -> MonoCut:
    """A mixed or padded cut as a plain cut of the file that holds its audio."""
    source = AudioSource("file", [0], str(path))
    recording = Recording(cut.id, [source], cut.sampling_rate, cut.num_samples, cut.duration)
    supervisions = [fastcopy(each, recording_id=cut.id, channel=0) for each in cut.supervisions]
    # What is aligned with one track's time would be misplaced on the whole.
    custom = {
        key: value for key, value in (cut.custom or {}).items() if not isinstance(value, TemporalArray | Recording)
    }
    return MonoCut(cut.id, 0, cut.duration, 0, supervisions, recording=recording, custom=custom)
