"""SNAC codes as a Lhotse extractor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.features.base import register_extractor

from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.output import OutputSpec
from lhotse_ext.extractors.settings import ModelConfig, Precision, check_choice, recorded_precision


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

    The 24 kHz model has 7 slots and 11.72 frames a second; the 32 and 44.1 kHz models have 15 slots. The decoder
    adds random noise, so the same codes never give quite the same audio.
    """

    name = "snac"
    config_type = SnacExtractorConfig

    def load_model(self) -> Any:
        from lhotse_ext.models.snac.codec import SnacCodec

        return SnacCodec(self.config.model, self.device, self.config.precision)

    def describe_output(self) -> OutputSpec:
        codec = self.model
        return OutputSpec(
            sampling_rate=codec.sampling_rate,
            frame_length=codec.frame_length,
            dimension=codec.slots,
            codebook_size=codec.model.codebook_size,
            weights=codec.weights,
        )

    def encode_clips(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        return self.model.encode(clips)

    def decode_codes(self, codes: np.ndarray) -> np.ndarray:
        return self.model.decode(codes)

    def _settings(self) -> dict[str, Any]:
        return {"untrained": self.model.untrained, **recorded_precision(self.config.precision)}
