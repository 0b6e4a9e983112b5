"""What a language model hears: a cut's Whisper embeddings, stored or computed, and their places in its row."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse.cut import Cut, MixedCut
from lhotse.utils import compute_num_samples

from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.datasets.batching import IGNORED, check_audio, pad
from lhotse_ext.datasets.token_dataset import pack_sequences, pad_sequences
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.faults.fields import check_usable, count_frames, load_usable, provenance_of, spoken_tracks
from lhotse_ext.faults.models import OneModel
from lhotse_ext.models.mel import SAMPLING_RATE
from lhotse_ext.store.provenance import Provenance

FIELD = "whisper"

_FRAME_SAMPLES = SAMPLING_RATE // 50


class Row(NamedTuple):
    """The ids and unshifted labels around a recording, which comes after the first ``before_audio`` of them."""

    ids: list[int]
    labels: list[int]
    before_audio: int


class Hearing:
    """
    :param whisper: computes the embeddings. Without one, the cuts' field ``whisper`` is read.
    :param stack: how many frames take one place in a row.
    """

    def __init__(self, whisper: Any, stack: int = 1) -> None:
        if whisper is not None and not hasattr(whisper, "encode_batch"):
            raise ConfigError(f"whisper must be a WhisperExtractor, not {whisper!r:.80}.")
        if type(stack) is not int or stack < 1:
            raise ConfigError(f"stack must be a whole number of frames, at least 1, not {stack!r}.")
        self.whisper, self.stack = whisper, stack

    def check(self, cut: Cut, models: OneModel, width: int | None = None) -> None:
        """Refuse a cut that cannot be heard, or whose stored embeddings have not this ``width``."""
        if self.whisper is not None:
            check_audio(cut)
            return
        check_usable(cut, FIELD)
        if width not in (None, found := getattr(cut, FIELD).shape[-1]):
            raise DataError(f"The question's embeddings have width {found}, not {width}. Extract all with one model.")
        models.check(cut, FIELD)

    def count_places(self, cut: Cut) -> int:
        """How many places the cut takes in a row. No data is read."""
        if self.whisper is None and not isinstance(cut, MixedCut) and cut.has_custom(FIELD):
            frames = count_frames(cut, FIELD)
        else:  # In samples, since 0.14 / 0.02 is just over 7.
            frames = math.ceil(compute_num_samples(cut.duration, SAMPLING_RATE) / _FRAME_SAMPLES)
        return math.ceil(frames / self.stack)

    def encoder_of(self, cuts: Iterable[Cut]) -> tuple[Provenance, int]:
        """What makes the embeddings of ``cuts``, and their width."""
        if self.whisper is not None:
            # Asking loads the model, and a rank may not have taken its own GPU yet.
            twin = type(self.whisper)(replace(self.whisper.config, device="cpu"))
            return Provenance(twin.provenance()), twin.feature_dim(SAMPLING_RATE)
        for cut in cuts:
            for track in spoken_tracks(cut):
                if track.has_custom(FIELD):
                    return provenance_of(track, FIELD), track.custom[FIELD].shape[-1]
        raise ConfigError("The cuts have no embeddings. Run prepare.py with store_embeddings=true.")

    def load(self, cut: Cut) -> np.ndarray:
        """The cut's embeddings, or the audio from which :meth:`embed` computes them."""
        if self.whisper is None:
            return load_usable(cut, FIELD)
        return read_cut(cut, [self.whisper.sampling_rate])[self.whisper.sampling_rate]

    def embed(self, loaded: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """``(frames, width)`` for each. Computed ones have the stored precision, so both ways give the same batch."""
        if self.whisper is None:
            return loaded
        return self.whisper.encode_batch(loaded, self.whisper.sampling_rate, stored=True)

    def batch(self, rows: Sequence[Row], loaded: Sequence[np.ndarray], filler: int, packed: bool) -> dict[str, Any]:
        """The rows with ``filler`` in their recordings' places, ``audio_mask``, and ``audio_features`` to go there."""
        features = [self._stacked(each) for each in self.embed(loaded)]
        ids, labels, masks = [], [], []
        for row, places in zip(rows, map(len, features), strict=True):
            at = row.before_audio
            ids.append(row.ids[:at] + [filler] * places + row.ids[at:])
            labels.append(row.labels[:at] + [IGNORED] * places + row.labels[at:])
            masks.append([0] * at + [1] * places + [0] * (len(row.ids) - at))
        batch = pack_sequences(ids, labels) if packed else pad_sequences(ids, labels, filler)
        batch["audio_mask"] = pad([np.concatenate(masks)] if packed else masks, 0)[0].bool()
        batch["audio_features"] = torch.cat(features)
        return batch

    def prompts(self, rows: Sequence[Row], cuts: Sequence[Cut], filler: int) -> dict[str, Any]:
        """The same for ``generate``: padded on the left, and without labels."""
        loaded = []
        for cut in cuts:
            try:
                self.check(cut, OneModel())
                loaded.append(self.load(cut))
            except DataError as error:
                raise DataError(f"Cut {cut.id!r} cannot be heard. {error}") from error
        if not loaded:
            raise ConfigError("There is nothing to answer. Pass at least one cut.")
        batch = self.batch(rows, loaded, filler, packed=False)
        del batch["labels"]
        shifts = (batch["attention_mask"] == 0).sum(1).tolist()
        for key in ("input_ids", "attention_mask", "audio_mask"):
            batch[key] = torch.stack([row.roll(shift) for row, shift in zip(batch[key], shifts, strict=True)])
        return batch

    def _stacked(self, frames: np.ndarray) -> torch.Tensor:
        """Float32 ``(places, stack * width)``. Zeros fill up the last place."""
        whole = torch.nn.functional.pad(pad([frames], 0)[0][0], (0, 0, 0, -len(frames) % self.stack))
        return whole.reshape(-1, self.stack * frames.shape[1])
