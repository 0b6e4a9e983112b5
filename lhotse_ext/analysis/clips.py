"""Reading a cut, or half of a ``.pt`` item, as a clip: the one form in which every input is checked."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from lhotse import Features
from lhotse.array import Array, TemporalArray
from lhotse.cut import Cut, MixedCut

from lhotse_ext.analysis.redaction import without_secrets
from lhotse_ext.audio.commands import refuse_commands
from lhotse_ext.datasets import pt_lists
from lhotse_ext.datasets.pt_lists import FEATURES, TOKENS, WORDS, Item
from lhotse_ext.faults import transcripts
from lhotse_ext.faults.catalogue import Check, Fault, as_array, malformed
from lhotse_ext.faults.fields import check_form, check_unchanged, is_local, provenance_of, spoken_tracks
from lhotse_ext.faults.leaks import former_names, speakers_of
from lhotse_ext.faults.models import SNAC, WHISPER, completed
from lhotse_ext.faults.transcripts import TimedWord, token_array
from lhotse_ext.store import fields
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import ORPHEUS, SNAC_FRAME_RATE
from lhotse_ext.text.transcripts import UNEXPLAINED

Manifest: TypeAlias = Array | TemporalArray | Features

_WINDOW_FRAMES = 1500  # Whisper's 30 s.


@dataclass
class Field:
    """An array that could be read. It is not empty, and time is its first axis.

    :param provenance: what it is. It names no extractor for an array of the user's own.
    :param values: codes are flat, frame after frame, as the last frame may be incomplete.
    :param width: values in a frame.
    :param frame_shift: seconds between frames; None for one value a clip.
    """

    provenance: Provenance
    values: np.ndarray
    dtype: str
    width: int
    frame_shift: float | None

    @property
    def frames(self) -> int:
        return self.values.size // self.width


@dataclass
class Clip:
    """A cut, or the question or the answer of a ``.pt`` item.

    :param duration: of the audio in seconds, where the input states it.
    :param transcribed_seconds: how much of it the transcript covers, where the input states that.
    :param conversation: its messages as text, if it has any. Clips of one recording that differ in it are no copies.
    :param declared: every field that the clip has, readable or not, with its provenance.
    :param unexplained: the stretches of speech that ``align`` found no words for.
    :param faults: what went wrong while reading.
    :param files: where its arrays are stored.
    :param is_padded: silence was added to the cut after extraction. ``cut`` is without it.
    :param fills_window: its embeddings fill Whisper's whole window, so they do not tell how long it is.
    """

    id: str
    duration: float | None = None
    transcribed_seconds: float | None = None
    declared: dict[str, Provenance] = field(default_factory=dict)
    fields: dict[str, Field] = field(default_factory=dict)
    text: str = ""
    conversation: str = ""
    text_tokens: np.ndarray | None = None
    words: list[TimedWord] = field(default_factory=list)
    unexplained: list[TimedWord] = field(default_factory=list)
    speakers: frozenset[str] = frozenset()
    former_names: dict[str, str] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    cut: Cut | None = None
    is_padded: bool = False
    fills_window: bool = False

    @property
    def codes(self) -> list[Field]:
        """The fields that hold a codec's codes."""
        return [each for each in self.fields.values() if each.provenance.is_codes]

    @property
    def has_offsets(self) -> bool:
        """Whether its codes are Orpheus's token ids, and not raw."""
        return any(each.values.min() >= ORPHEUS.audio_start for each in self.codes)

    @property
    def seconds(self) -> float | None:
        """The stated duration, or else the one that the frames give."""
        timed = (each.frames * each.frame_shift for each in self.fields.values() if each.frame_shift)
        return next(timed, None) if self.duration is None else self.duration

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Note the fault that the block raises, and go on."""
        try:
            yield
        except Fault as fault:
            self.faults.append(fault.with_traceback(None))


def clip_of_cut(cut: Cut) -> Clip:
    """Read a cut with all its arrays. Whatever is wrong with it goes into the clip's ``faults``."""
    tracks = spoken_tracks(cut)
    # Padding adds nothing to check, and its filler would pass for bad codes.
    plain = tracks[0] if len(tracks) == 1 and not (isinstance(cut, MixedCut) and cut.transforms) else cut
    clip = Clip(str(cut.id), cut=plain, is_padded=plain is not cut)
    with clip.noting():
        transcripts.check_times(plain)
    if clip.faults:
        return clip
    clip.duration, clip.speakers, clip.former_names = float(plain.duration), speakers_of(plain), former_names(plain)
    for track in tracks:
        custom = track.custom or {}
        arrays = [each.array for each in custom.values() if isinstance(each, TemporalArray)]
        features = track.features
        # An imported cut's features are one of its fields again.
        if features and any(
            (each.storage_path, each.storage_key) == (features.storage_path, features.storage_key) for each in arrays
        ):
            features = None
        for name, manifest in [*custom.items(), ("features", features)]:
            if isinstance(manifest, Manifest) and name not in clip.declared:
                with clip.noting():
                    _read_field(clip, plain, name, manifest, track)
    with clip.noting():
        _read_transcript(clip, plain)
    with clip.noting():
        clip.conversation = str(transcripts.conversation(plain) or "")
    return clip


def _read_field(clip: Clip, cut: Cut, name: str, manifest: Manifest, track: Cut) -> None:
    if isinstance(manifest, Features):
        provenance = completed(Provenance({"extractor": manifest.type}), manifest.type, manifest.num_features)
    else:
        provenance = provenance_of(track, name)
    clip.declared[name] = provenance
    stored = manifest.array if isinstance(manifest, TemporalArray) else manifest
    if stored.storage_path:
        one_file_each = stored.storage_type.endswith("_files")
        clip.files.append(f"{stored.storage_path}/{stored.storage_key}" if one_file_each else stored.storage_path)
    refuse_commands(stored)
    try:
        if isinstance(manifest, Features):
            loaded = cut.load_features()
        elif provenance.entries:
            loaded = fields.load_field_through_hdf5(cut, name)
        else:  # The user's own array, which may well end a frame before its audio, as wav2vec's do.
            loaded = cut.load_custom(name)
    except MemoryError:
        raise
    except Exception as error:  # Each of Lhotse's storage back ends raises its own types.
        raise _reading_fault(error, name, stored.storage_path) from None

    values = as_array(loaded)
    if not provenance.extractor and (values is None or values.dtype == np.uint8):
        del clip.declared[name]  # These are bytes, which only their writer can judge.
    elif values is None:
        raise malformed(name, loaded, "an array of numbers")
    elif values.size or provenance.extractor:
        check_form(name, provenance, values.shape, values.dtype)
        clip.fields[name] = _field(provenance, manifest, values)
        if is_local(cut):
            check_unchanged(cut, name)


def _field(provenance: Provenance, manifest: Manifest, values: np.ndarray) -> Field:
    if not provenance.extractor:
        values = np.moveaxis(values, getattr(manifest, "temporal_dim", 0), 0)
    is_one_vector = isinstance(manifest, Array) and values.ndim == 1 and not provenance.is_codes
    width = values.size if is_one_vector else values[0].size
    frame_shift = provenance.frame_shift or getattr(manifest, "frame_shift", None)
    if provenance.is_codes:
        values = values.reshape(-1)
    return Field(provenance, values, values.dtype.name, width, frame_shift)


def _reading_fault(error: Exception, name: str, path: object) -> Fault:
    """The fault that an error in reading an array stands for."""
    if isinstance(error, fields.StaleFieldError):
        return Fault(Check.STALE_FIELD, name, error.change)
    if isinstance(error, fields.NewerFormatError):
        return Fault(Check.NEWER_FORMAT, name, str(error))
    if isinstance(error, fields.MissingShardError | FileNotFoundError):
        return Fault(Check.MISSING_SHARD, name, str(path))
    check = Check.DAMAGED_SHARD if isinstance(error, fields.DamagedShardError) else Check.UNREADABLE_FIELD
    cause = without_secrets(" ".join(str(error.__cause__ or error).split()))
    return Fault(check, name, f"{path} ({cause:.150})")


def _read_transcript(clip: Clip, cut: Cut) -> None:
    supervisions, custom = transcripts.transcribed(cut), cut.custom or {}
    clip.text = transcripts.joined_text(supervisions)
    clip.transcribed_seconds = sum(max(each.duration, 0) for each in supervisions) or None
    with clip.noting():  # After one of these faults, the words would only repeat it.
        transcripts.optional_transcript(cut)
        words = transcripts.timed_words(cut)
        transcripts.check_words_fresh(cut)
        clip.words = words
        clip.unexplained = transcripts.timed_words(cut, UNEXPLAINED) if words else []
    match custom.get("word_tokens"):
        case [*by_word] if len(by_word) == len(clip.words) and all(type(each) is list for each in by_word):
            clip.words = [word._replace(tokens=len(each)) for word, each in zip(clip.words, by_word, strict=True)]
    clip.text_tokens = token_array(custom.get("text_tokens"))
    if clip.text_tokens is not None:
        transcripts.check_tokens_fresh(cut)


def question_of_item(clip_id: str, item: Item) -> Clip:
    """Read the question of a ``.pt`` item."""
    clip = Clip(clip_id)
    with clip.noting():
        clip.text = pt_lists.read_text(item, "text")
    if (features := item.get(FEATURES)) is not None:
        clip.declared[FEATURES] = WHISPER
        with clip.noting():
            values = _as_written(item, FEATURES, pt_lists.read_features(item))
            dtype = str(features.dtype).removeprefix("torch.")
            clip.fields[FEATURES] = Field(WHISPER, values, dtype, values.shape[1], WHISPER.frame_shift)
            clip.fills_window = len(values) == _WINDOW_FRAMES
    return clip


def answer_of_item(clip_id: str, item: Item) -> Clip:
    """Read the answer of a ``.pt`` item."""
    clip = Clip(clip_id)
    with clip.noting():
        clip.text = pt_lists.read_text(item, "answer")
    if item.get(TOKENS) is not None:
        clip.declared[TOKENS] = SNAC
        with clip.noting():
            values = _as_written(item, TOKENS, pt_lists.read_tokens(item, TOKENS))
            provenance = Provenance(SNAC.to_dict() | {"untrained": item.get("untrained") is True})
            clip.fields[TOKENS] = Field(provenance, values, values.dtype.name, ORPHEUS.slots, SNAC.frame_shift)
    with clip.noting():
        clip.text_tokens = token_array(item.get("text_tokens"))
    with clip.noting():
        words = pt_lists.read_words(item)
        for text, start, end, tokens in words:
            count = None if tokens is None else len(tokens)
            clip.words.append(TimedWord(text, start / SNAC_FRAME_RATE, end / SNAC_FRAME_RATE, count))
        if clip.has_offsets:
            transcripts.check_text_ids(WORDS, [token for word in words for token in word.tokens or ()])
    return clip


def _as_written(item: Item, key: str, values: np.ndarray) -> np.ndarray:
    """Refuse a further axis. ``import`` removes it, but a trainer that reads the list itself would not."""
    if np.ndim(item[key]) != values.ndim:
        raise malformed(key, item[key], f"the shape {values.shape}")
    return values
