"""Lhotse's own extractors, such as ``Fbank``, in the form that ``extract`` runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lhotse import FeatureExtractor

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.output import as_array, check_values
from lhotse_ext.extractors.settings import ModelConfig, recorded_settings
from lhotse_ext.models.devices import is_out_of_memory


class StockExtractor:
    """Any Lhotse ``FeatureExtractor``, with the methods of :class:`ModelExtractor` that a job calls."""

    def __init__(self, extractor: FeatureExtractor) -> None:
        self._extractor = extractor
        self.name = extractor.name or type(extractor).__name__
        self.config = ModelConfig(device=str(extractor.device))

    @property
    def device(self) -> torch.device:
        return torch.device(self.config.device)

    @property
    def sampling_rate(self) -> int | None:
        """The rate that the extractor was set up for, or None if it takes each cut at its own rate."""
        config = self._extractor.config
        # Lhotse's extractors keep it in one of three places. The last is kaldifeat's.
        for holder in (config, self._extractor, getattr(config, "frame_opts", None)):
            if rate := getattr(holder, "sampling_rate", None):
                return int(rate)
        return None

    def provenance(self) -> dict[str, Any]:
        return {
            "extractor": self.name,
            "frame_shift": float(self._extractor.frame_shift),
            "config": recorded_settings(dataclasses.asdict(self._extractor.config)),
        }

    def encode_batch(
        self, clips: Sequence[np.ndarray], sampling_rate: int, *, stored: bool = False
    ) -> list[np.ndarray]:
        """Clips go one at a time, because the padding in Lhotse's batches changes a clip's last frames."""
        return [self._encode(clip, sampling_rate) for clip in clips]

    def _encode(self, clip: np.ndarray, sampling_rate: int) -> np.ndarray:
        try:
            with torch.no_grad():
                features = as_array(self._extractor.extract(clip[None], sampling_rate))
        except (AssertionError, RuntimeError, ValueError) as error:  # Such as a clip shorter than one window.
            if is_out_of_memory(error):
                raise
            raise DataError(f"{self.name} failed on this clip ({error!r:.200}). Check its length and rate.") from error
        check_values(features)
        return features


def as_model_extractor(extractor: object) -> ModelExtractor | StockExtractor:
    """``extractor`` itself if a job can run it, or else a Lhotse extractor wrapped so that it can."""
    if isinstance(extractor, ModelExtractor | StockExtractor):
        return extractor
    if isinstance(extractor, FeatureExtractor):
        return StockExtractor(extractor)
    raise ConfigError(
        f"{extractor!r:.80} is not an extractor. Pass an instance of one, such as SnacExtractor() or lhotse.Fbank()."
    )
