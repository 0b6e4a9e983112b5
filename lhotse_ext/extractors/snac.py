"""SNAC codes as a Lhotse extractor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.features.base import register_extractor
from lhotse.utils import compute_num_samples

from lhotse_ext.audio.reading import resample
from lhotse_ext.errors import DataError
from lhotse_ext.extractors.base import ModelConfig, ModelExtractor, Precision, check_choice


@dataclass
class SnacExtractorConfig(ModelConfig):
    """
    :param model: a hub name, or a folder with ``config.json`` and ``pytorch_model.bin``.
    :param device: ``"auto"`` (CUDA if there is one), ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    :param precision: what the encoder's convolutions compute in. Half precision is meant for GPUs, and changes codes.
    """

    model: str = "hubertsiuzdak/snac_24khz"
    precision: Precision = "float32"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("precision", self.precision, Precision)


@register_extractor
class SnacExtractor(ModelExtractor):
    """Raw SNAC codes, int16 ``(frames, slots)``, with a frame's levels in depth-first order.

    The 24 kHz model has 7 slots and 11.72 frames a second; the 32 and 44.1 kHz models have 15 slots.
    """

    name = "snac"
    config_type = SnacExtractorConfig

    def feature_dim(self, sampling_rate: int) -> int:
        return self._model.slots

    def decode(self, codes: Any, duration: float | None = None, sampling_rate: int | None = None) -> np.ndarray:
        """Float32 ``(samples,)`` audio for ``(frames, slots)`` codes. The decoder adds random noise.

        :param duration: the clip's true length in seconds, such as ``cut.duration``. Without it the audio
            includes the padding up to a whole frame.
        :param sampling_rate: the rate of the result; by default the model's, :attr:`sampling_rate`.
        """
        audio = self._model.decode(np.asarray(codes.cpu() if hasattr(codes, "cpu") else codes))
        available = len(audio) / self.sampling_rate
        # A truncated cut holds the nearest number of frames, which can be part of a frame short.
        if duration is not None and not 0 < duration < available + self.frame_shift:
            raise DataError(f"{len(codes)} frames hold {available:.3f} s, so they cannot give {duration} s.")
        sampling_rate = sampling_rate or self.sampling_rate
        audio = resample(audio, self.sampling_rate, sampling_rate)
        return audio if duration is None else audio[: compute_num_samples(duration, sampling_rate)]

    def _load(self) -> Any:
        from lhotse_ext.models.snac.codec import SnacCodec

        return SnacCodec(self.config.model, self.device, self.config.precision)

    def _settings(self) -> dict[str, Any]:
        return {"codebook_size": self._model.model.codebook_size, "untrained": self._model.untrained}
