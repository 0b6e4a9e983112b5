"""S3 speech tokens as a Lhotse extractor."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from lhotse.features.base import register_extractor

from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors.base import ModelConfig, ModelExtractor


@dataclass
class S3ExtractorConfig(ModelConfig):
    """
    :param model: a hub name or folder with Chatterbox's ``s3gen.safetensors``, that file, a saved state of
        ``s3tokenizer.S3TokenizerV2``, or its ``.onnx`` file.
    :param device: ``"auto"`` (CUDA if there is one), ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    :param prompt_duration: encode only this many first seconds of each clip, filled up with silence, as a voice
        prompt. These tokens differ from the whole clip's first ones, which have heard what follows.
    """

    model: str = "ResembleAI/chatterbox"
    prompt_duration: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt_duration is not None:
            if not 0.1 <= self.prompt_duration <= 30:
                raise ConfigError(f"prompt_duration must be from 0.1 to 30 s, not {self.prompt_duration}.")
            self.prompt_duration = float(self.prompt_duration)


@register_extractor
class S3Extractor(ModelExtractor):
    """S3 v2 codes from 0 to 6560, int16 ``(frames, 1)`` at 25 frames a second. It needs the extra ``s3``."""

    name = "s3"
    config_type = S3ExtractorConfig

    def feature_dim(self, sampling_rate: int) -> int:
        return 1

    def _load(self) -> Any:
        from lhotse_ext.models.s3 import S3Tokenizer

        return S3Tokenizer(self.config.model, self.device)

    def _settings(self) -> dict[str, Any]:
        settings = {"codebook_size": self._model.codebook_size, "untrained": self._model.untrained}
        if self.config.prompt_duration is None:
            return settings
        return {**settings, "frame_shift": None, "prompt_duration": self.config.prompt_duration}

    def _encode(self, clips: list[np.ndarray], stored: bool) -> list[np.ndarray]:
        if self.config.prompt_duration is not None:
            length = int(self.config.prompt_duration * self.sampling_rate)
            clips = [np.pad(clip[:length], (0, max(0, length - len(clip)))) for clip in clips]
        return self._model.encode(clips)

    def _extract(self, *arguments: Any, **options: Any) -> list[np.ndarray]:
        if self.config.prompt_duration is not None:
            raise ConfigError("A prompt does not span its cut. Use encode(), or store it with lhotse_ext.extract().")
        return super()._extract(*arguments, **options)
