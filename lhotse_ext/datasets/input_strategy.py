"""A stored field as the input of Lhotse's own datasets."""

import math
from types import SimpleNamespace
from typing import Any

import torch
from lhotse import CutSet
from lhotse.array import TemporalArray
from lhotse.cut import Cut, MixedCut
from lhotse.dataset.input_strategies import BatchIO

from lhotse_ext.datasets.batching import PADDING, pad
from lhotse_ext.errors import DataError
from lhotse_ext.faults.fields import check_usable, count_frames, load_usable, spoken_tracks
from lhotse_ext.faults.models import OneModel
from lhotse_ext.store.fields import true_frame_shift

_SLACK = 1e-3  # Seconds by which Lhotse's rounding can move a time.


class StoredField(BatchIO):
    """An input strategy that reads a field: ``K2SpeechRecognitionDataset(input_strategy=StoredField("whisper"))``.

    ``inputs`` is ``(batch, frames, width)``: embeddings as float32 padded with 0, and codes as int64 padded with -1.
    The supervisions' ``start_frame`` and ``num_frames``, and the words' times, count the field's frames. Cuts may be
    truncated or padded. Unlike in our datasets, an unusable cut raises :class:`DataError`, as does one that was mixed
    or augmented after extraction.
    """

    def __init__(self, field: str = "whisper") -> None:
        super().__init__()
        self.field, self._models = field, OneModel()
        #: Lhotse's dataset looks here for the frame shift of word times.
        self.extractor = SimpleNamespace(frame_shift=None)

    def __call__(self, cuts: CutSet) -> Any:
        """The padded field and each cut's number of frames; and the cuts, if Lhotse's dataset must take them anew."""
        arrays = []
        for cut in cuts:
            try:
                _, self.extractor.frame_shift = self._frames(cut)
                arrays.append(load_usable(cut, self.field))
            except DataError as error:
                raise DataError(f"Cut {cut.id!r} cannot be used. {error}") from error
        inputs, lengths = pad(arrays, 0 if arrays[0].dtype.kind == "f" else PADDING)
        if any(cut.has_features for cut in cuts) and all(each.alignment for cut in cuts for each in cut.supervisions):
            # The dataset would count the words' times in frames of the cuts' own features.
            return inputs, lengths.int(), CutSet.from_cuts(cut.drop_features() for cut in cuts)
        return inputs, lengths.int()

    def supervision_intervals(self, cuts: CutSet) -> dict[str, torch.Tensor]:
        """int32 ``sequence_idx``, ``start_frame`` and ``num_frames``. Each supervision has at least one frame."""
        intervals = []
        for row, cut in enumerate(cuts):
            frames, shift = self._frames(cut)
            for each in cut.supervisions:
                start = min(max(round(each.start / shift), 0), frames - 1)
                # The models give a frame for each step that the audio has begun, so an end is rounded up.
                end = frames if each.end > cut.duration - _SLACK else math.ceil(each.end / shift - 1e-6)
                intervals.append((row, start, max(min(end, frames) - start, 1)))
        columns = torch.tensor(intervals, dtype=torch.int32).reshape(-1, 3).T.contiguous()
        return dict(zip(("sequence_idx", "start_frame", "num_frames"), columns, strict=True))

    def supervision_masks(self, cuts: CutSet) -> torch.Tensor:
        """float32 ``(batch, frames)``: 1 within the supervisions, and 0 elsewhere."""
        masks = torch.zeros(len(cuts), max(self._frames(cut)[0] for cut in cuts))
        for row, start, frames in zip(*self.supervision_intervals(cuts).values(), strict=True):
            masks[row, start : start + frames] = 1
        return masks

    def _frames(self, cut: Cut) -> tuple[int, float]:
        """How many frames the cut has, with its padding, and the seconds between them."""
        check_usable(cut, self.field)
        (track,) = spoken_tracks(cut)
        if not isinstance(track.custom[self.field], TemporalArray):
            raise DataError(f"The field {self.field!r} has no frames. Name one that has, such as whisper.")
        self._models.check(track, self.field)
        frames, shift = count_frames(track, self.field), true_frame_shift(track, self.field)
        return max(frames, math.ceil(cut.duration / shift - 1e-6)) if isinstance(cut, MixedCut) else frames, shift
