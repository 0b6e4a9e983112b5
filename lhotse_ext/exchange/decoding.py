"""``decode``: the codes in cuts, in exports and in a model's output, as audio files to listen to."""

import dataclasses
import io
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from lhotse.utils import compute_num_samples

from lhotse_ext.datasets.codes import find_codes_field
from lhotse_ext.datasets.pt_lists import load_pt_list, read_codes
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.orpheus_files import OrpheusFile
from lhotse_ext.exchange.outcome import Outcome, as_unicode, file_stem
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.extractors.registry import decoder_for
from lhotse_ext.files import refuse_to_replace, replacing, user_path, writing_in
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import ORPHEUS, TokenLayout

#: The name of the program in our WAV files.
_SOFTWARE = "lhotse-ext"

_log = logging.getLogger(__name__)


class Coded(NamedTuple):
    """Something to decode.

    :ivar read: gives its raw codes, ``(frames, slots)``, and what is known of the model that made them.
    :ivar duration: the clip's true length in seconds, where that is known.
    :ivar recordings: the audio files that its cut uses.
    """

    id: str
    read: Callable[[], tuple[np.ndarray, Provenance]]
    duration: float | None = None
    recordings: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class IdMeaning:
    """What token ids stand for. The default is Orpheus's ids for the codes of SNAC."""

    layout: TokenLayout = ORPHEUS
    codec: Provenance = dataclasses.field(default_factory=Provenance)

    def recorded_in(self, file: OrpheusFile) -> "IdMeaning":
        """What ``file`` records of its ids, or this meaning if it records nothing."""
        return IdMeaning(file.layout, file.codec) if file.layout else self

    def read(self, ids: Any) -> tuple[np.ndarray, Provenance]:
        return self.layout.ids_to_codes(ids), self.codec


def in_cuts(cuts: Iterable[Cut], field: str | None = None) -> Iterator[Coded]:
    """The codes of each cut, from ``field`` or else from whichever field holds codes."""

    def read(cut: Cut) -> tuple[np.ndarray, Provenance]:
        name = field or find_codes_field([cut])
        return load_field(cut, name), Provenance.of(cut, name)

    for cut in cuts:
        sources = cut.recording.sources if isinstance(cut, DataCut) and cut.has_recording else []
        yield Coded(cut.id, partial(read, cut), cut.duration, [each.source for each in sources if each.type == "file"])


def in_parquet(paths: Iterable[Path], assumed: IdMeaning) -> Iterator[Coded]:
    """The rows of Parquet files. ``assumed`` is for files that do not record what their ids mean."""
    for path in paths:
        file = OrpheusFile(path)
        meaning = assumed.recorded_in(file)
        # In another tool's file, a column called duration may mean anything.
        columns = ["id", "input_ids", "duration"] if file.format else ["id", "input_ids"]
        for number, row in enumerate(file.rows(*columns)):
            name = str(row.get("id", f"{path.stem}-{number:06d}"))
            yield Coded(name, partial(meaning.read, row["input_ids"]), row.get("duration"))


def in_pt_list(path: Path) -> Iterator[Coded]:
    """The answers of a speech-to-speech ``.pt`` list."""
    for index, item in enumerate(load_pt_list(path)):
        yield Coded(str(item.get("id", f"{path.stem}-{index:06d}")), partial(read_codes, item))


def in_text(path: Path, meaning: IdMeaning) -> Iterator[Coded]:
    """The lines of a text file. Each is a sequence of ids, parted by spaces or commas, with or without brackets."""

    def read(line: str, name: str) -> tuple[np.ndarray, Provenance]:
        try:
            ids = np.array(line.translate(str.maketrans("[],", "   ")).split(), np.int64)
        except (ValueError, OverflowError):
            raise DataError(f"Expected token ids, but the line reads {line!r:.60}. Mend or remove it.") from None
        codes = meaning.layout.ids_to_codes(ids, drop_unfinished=True)
        if extra := np.count_nonzero(ids >= meaning.layout.audio_start) - codes.size:
            _log.warning("%r ends in an unfinished frame, whose %d id(s) are not decoded.", name, extra)
        return codes, meaning.codec

    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), start=1):
        if line.strip():
            name = f"{path.stem}-{number}"
            yield Coded(name, partial(read, line, name))


def decode(
    items: Callable[[], Iterable[Coded]],
    folder: Path,
    model: str | None = None,
    device: str = "auto",
    ids: Collection[str] = (),
    limit: int | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Write ``<id>.wav`` for each item. One that cannot be decoded is named and left out.

    :param items: gives the items, each time that it is called.
    :param model: where the codec's weights are. By default they are where the codes' provenance says.
    :param ids: decode only these.
    :param limit: stop after this many.
    :param overwrite: also replace files that no decoding wrote.
    """
    decoders: dict[str, ModelExtractor] = {}
    wanted = set(map(as_unicode, ids))

    def chosen() -> Iterator[tuple[Coded, Path]]:
        uses: Counter[str] = Counter()
        for item in islice((each for each in items() if not wanted or as_unicode(each.id) in wanted), limit):
            stem = file_stem(item.id)
            uses[stem] += 1
            # No stem holds a plus sign, so a repeated id cannot take another id's name.
            yield item, folder / (f"{stem}.wav" if uses[stem] == 1 else f"{stem}+{uses[stem]}.wav")

    def sound(item: Coded) -> tuple[np.ndarray, int]:
        codes, codec = item.read()
        if not len(codes):
            raise DataError("It holds no audio ids. Check the token layout.")
        if codec.digest() not in decoders:
            decoders[codec.digest()] = decoder_for(codec, model, device)
        decoder = decoders[codec.digest()]
        audio, rate = decoder.decode(codes), decoder.sampling_rate
        # Codes whose repeated frames were removed are shorter than the duration.
        return audio if item.duration is None else audio[: compute_num_samples(item.duration, rate)], rate

    def is_ours(item: Coded, path: Path) -> bool:
        is_in_use = path.resolve() in {Path(recording).resolve() for recording in item.recordings}
        return not is_in_use and _is_our_wav(path, partial(sound, item))

    if not overwrite and folder.is_dir() and any(folder.iterdir()):
        for item, path in chosen():
            refuse_to_replace([path], partial(is_ours, item))

    outcome, missing = Outcome(), set(wanted)
    with writing_in(folder):
        for item, path in chosen():
            missing.discard(as_unicode(item.id))
            with outcome.item(item.id):
                _write(path, *sound(item))
                outcome.files.append(path)
    stopped_early = outcome.count + len(outcome.left_out) == limit
    if missing and not stopped_early:
        raise ConfigError(f"No item has the id {', '.join(map(repr, sorted(missing)))}. Check the spelling.")
    outcome.require_any()
    return outcome


def write_wav(path: str | os.PathLike[str], audio: np.ndarray, sampling_rate: int, *, overwrite: bool = False) -> None:
    """Write mono audio as a 16-bit WAV file, whole or not at all.

    :param overwrite: also replace a file that was not written this way, such as a recording.
    """
    path = user_path(path)
    refuse_to_replace([path], lambda found: _is_our_wav(found, lambda: (audio, sampling_rate)), overwrite)
    with writing_in(path.parent):
        _write(path, audio, sampling_rate)


def _write(path: Path, audio: np.ndarray, rate: int) -> None:
    buffer = io.BytesIO()
    with soundfile.SoundFile(buffer, "w", rate, 1, "PCM_16", format="WAV") as wav:
        wav.software = _SOFTWARE
        wav.write(audio.clip(-1, 1))
    with replacing(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())


def bears_our_name(path: Path) -> bool:
    """Whether a WAV file says that this program wrote it."""
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as wav:
            return wav.software.startswith(_SOFTWARE)
    except soundfile.SoundFileError:
        return False


def _is_our_wav(path: Path, sound: Callable[[], tuple[np.ndarray, int]]) -> bool:
    """Whether the file bears our name, or else already holds what ``sound`` gives, so that nothing is lost."""
    if bears_our_name(path):
        return True
    try:
        with path.open("rb") as file, soundfile.SoundFile(file) as wav:
            audio, rate = sound()
            if (wav.samplerate, wav.channels, wav.frames, wav.subtype) != (rate, 1, len(audio), "PCM_16"):
                return False
            found = wav.read()
    except (soundfile.SoundFileError, DataError):
        return False
    # SNAC's decoder adds noise, so a second decoding shows how far two may lie apart. A recording lies further,
    # at about the level of the sound itself.
    audio = audio.clip(-1, 1)
    level, noise, distance = (np.sqrt(np.mean((audio - other) ** 2)) for other in (0, sound()[0].clip(-1, 1), found))
    return bool(distance <= min(2 * noise + 0.01 * level, (noise + level) / 2) + 2**-15)
