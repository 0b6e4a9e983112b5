"""Speaker embeddings as an extractor."""

from dataclasses import dataclass
from typing import Any, NoReturn

from lhotse.features.base import register_extractor

from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors.base import ModelConfig, ModelExtractor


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

    def feature_dim(self, sampling_rate: int) -> int:
        return self._model.width

    def _load(self) -> Any:
        from lhotse_ext.models.speaker import SpeakerEncoder

        return SpeakerEncoder(self.config.model, self.device)

    def _settings(self) -> dict[str, Any]:
        return {"frame_shift": None, "untrained": self._model.untrained}

    def _extract(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ConfigError(
            "A speaker embedding has no frames, so it cannot be a cut's features. "
            "Use encode(), or store it with lhotse_ext.extract()."
        )
