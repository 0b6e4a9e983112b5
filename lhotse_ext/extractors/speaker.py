"""Speaker embeddings as an extractor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.features.base import register_extractor

from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.output import OutputSpec
from lhotse_ext.extractors.settings import ModelConfig


@dataclass
class SpeakerExtractorConfig(ModelConfig):
    """
    :param model: a hub name or folder with Chatterbox's ``ve.safetensors``, that file, or Resemblyzer's
        ``pretrained.pt``.
    :param device: ``"auto"`` (CUDA if there is one), ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    """

    model: str = "ResembleAI/chatterbox"


@register_extractor
class SpeakerExtractor(ModelExtractor):
    """One float32 unit vector ``(256,)`` for a whole clip. The dot product of two tells how alike the voices are."""

    name = "speaker"
    config_type = SpeakerExtractorConfig

    def load_model(self) -> Any:
        from lhotse_ext.models.speaker import SpeakerEncoder

        return SpeakerEncoder(self.config.model, self.device)

    def describe_output(self) -> OutputSpec:
        encoder = self.model
        return OutputSpec(
            sampling_rate=encoder.sampling_rate,
            frame_length=encoder.frame_length,
            dimension=encoder.width,
            has_frames=False,
            weights=encoder.weights,
        )

    def encode_clips(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        return self.model.encode(clips)

    def _settings(self) -> dict[str, Any]:
        return {"untrained": self.model.untrained}
