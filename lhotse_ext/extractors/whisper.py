"""Whisper encoder embeddings as a Lhotse extractor."""

import copy
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from lhotse.features.base import register_extractor

from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.output import OutputSpec
from lhotse_ext.extractors.settings import ModelConfig, Precision, check_choice, recorded_precision
from lhotse_ext.store.provenance import Provenance

_Stored = Literal["float16", "float32"]
_Window = Literal["full", "thin"]
_Backend = Literal["auto", "torch"]
_Settled = Literal["int16", Precision]
_Precision = Literal["auto", _Settled]
_WIDEST_SPACING = 64  # Beyond it, hardly any time is left to save.


@dataclass
class WhisperExtractorConfig(ModelConfig):
    """
    :param model: a hub name, a transformers folder or an openai-whisper ``.pt`` file.
    :param device: ``"auto"`` (CUDA if there is one), ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    :param layer: an index into transformers' ``hidden_states``: 0 is the first layer's input, ``n`` the output
        of layer ``n``, and -1 the encoder's output, after the final layer norm.
    :param dtype: what is written to disk.
    :param window: ``"full"`` pads every clip to 30 s, as Whisper was trained, and gives the reference's values.
        ``"thin"`` computes only a weighted sample of that padding, which is several times faster on short clips and
        stays close to ``"full"``.
    :param precision: what the layers' matrix products compute in. ``"auto"`` is ``"float16"`` on CUDA, as in
        openai-whisper, and ``"float32"`` elsewhere, but a folder goes on in the precision that it was begun with.
        ``"int16"`` is for x86-64 CPUs with AVX2: it is faster than float32, stays very close to it, and
        keeps its weights in half the memory.
    :param backend: what computes on a CPU; the results differ by rounding alone. ``"auto"`` takes the compiled
        kernels, which are faster. ``"torch"`` rounds most like openai-whisper.
    :param spacing: with ``window="thin"``, one in so many frames of the padding is computed. Less is closer to
        ``"full"``, and more is faster.
    """

    model: str = "openai/whisper-large-v3"
    layer: int = -1
    dtype: _Stored = "float16"
    window: _Window = "full"
    precision: _Precision = "auto"
    backend: _Backend = "auto"
    spacing: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("precision", self.precision, _Precision)
        check_choice("window", self.window, _Window)
        check_choice("backend", self.backend, _Backend)
        check_choice("dtype", self.dtype, _Stored)
        if not isinstance(self.layer, int):
            raise ConfigError(f"layer must be a whole number (-1 is the last), not {self.layer!r}.")
        if type(self.spacing) is not int or not 1 <= self.spacing <= _WIDEST_SPACING:
            raise ConfigError(f"spacing must be a whole number from 1 to {_WIDEST_SPACING}, not {self.spacing!r}.")


@register_extractor
class WhisperExtractor(ModelExtractor):
    """Encoder states, float32 ``(frames, width)`` at 50 frames a second, trimmed to the clip."""

    name = "whisper"
    config_type = WhisperExtractorConfig

    @property
    def frame_shift(self) -> float:
        return 0.02  # The same for every size, so asking loads no weights.

    @property
    def precision(self) -> _Settled:
        """The precision that ``config.precision`` stands for in this process."""
        if self.config.precision != "auto":
            return self.config.precision
        # A device that is named need not exist here, as in a process that only hands out the work.
        device = str(self.device) if self.config.device == "auto" else self.config.device
        return "float16" if device.startswith("cuda") else "float32"

    def continuing(self, stored: Provenance) -> "WhisperExtractor":
        if self.config.precision != "auto" or stored.extractor != self.name:
            return self
        settled = copy.copy(self)
        settled.config = replace(self.config, precision=stored.precision)
        settled._loaded = self._loaded if self.precision == stored.precision else {}
        return settled

    def load_model(self) -> Any:
        from lhotse_ext.models.whisper.encoder import WhisperEncoder

        config = self.config
        spacing = config.spacing if config.window == "thin" else 1
        return WhisperEncoder(config.model, self.device, config.layer, self.precision, config.backend, spacing)

    def describe_output(self) -> OutputSpec:
        encoder = self.model
        return OutputSpec(
            sampling_rate=encoder.sampling_rate,
            frame_length=encoder.frame_length,
            dimension=encoder.width,
            weights=encoder.weights,
        )

    def encode_clips(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        return self.model.encode(clips, "float32")

    def _encode(self, clips: list[np.ndarray], stored: bool) -> list[np.ndarray]:
        # The encoder lowers the data type itself, and refuses values that do not fit it.
        return self.model.encode(clips, self.config.dtype) if stored else self.encode_clips(clips)

    def _settings(self) -> dict[str, Any]:
        settings = {"layer": self.model.layer, "dtype": self.config.dtype, "window": self.config.window}
        if self.config.window == "thin":  # The spacing does not change what `full` gives.
            settings["spacing"] = self.config.spacing
        return settings | recorded_precision(self.precision)
