"""What the extractors share: lazy loading, any input format, and Lhotse's conventions."""

import dataclasses
import os
import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any, Literal, TypeVar, get_args

import numpy as np
import torch
from lhotse import FeatureExtractor, Features
from lhotse.features.base import store_feature_array
from lhotse.features.io import FeaturesWriter
from lhotse.qa import validate_features
from lhotse.utils import compute_num_frames_from_samples

from lhotse_ext.audio.reading import resample, to_mono
from lhotse_ext.config import from_mapping
from lhotse_ext.errors import ConfigError
from lhotse_ext.models.devices import choose_device

_Config = TypeVar("_Config", bound="ModelConfig")
_LOADING = threading.Lock()

Precision = Literal["float32", "float16", "bfloat16"]


@dataclasses.dataclass
class ModelConfig:
    """Settings that every extractor has."""

    model: str
    device: str = "auto"

    def __post_init__(self) -> None:
        # Kept as text, so that YAML can hold them.
        self.model, self.device = os.fspath(self.model), str(self.device)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls: type[_Config], data: Mapping[str, Any]) -> _Config:
        return from_mapping(cls, data, cls.__name__)


class ModelExtractor(FeatureExtractor):
    """A neural model as a Lhotse extractor.

    ``encode`` gives every frame that the model produces. ``extract``, which Lhotse calls, gives the number of
    frames that Lhotse expects, which can be one fewer.
    """

    def __init__(self, config: ModelConfig | None = None) -> None:
        if config is not None and not isinstance(config, self.config_type):
            raise ConfigError(f"{type(self).__name__} takes a {self.config_type.__name__}, not {config!r}.")
        super().__init__(config)
        self._loaded: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaded": None}  # Another process loads its own copy, on its own device.

    @abstractmethod
    def _load(self) -> Any:
        """The model, with ``sampling_rate``, ``frame_length``, ``weights`` and ``encode(clips)``."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What the provenance says beside the model's name and weights."""

    @property
    def _model(self) -> Any:
        if self._loaded is None:
            with _LOADING:
                self._loaded = self._loaded or self._load()
        return self._loaded

    @property
    def device(self) -> torch.device:
        return choose_device(self.config.device)

    @property
    def sampling_rate(self) -> int:
        """The model's own rate in Hz. Audio at any other is resampled."""
        return self._model.sampling_rate

    @property
    def frame_shift(self) -> float:
        """Seconds between frames."""
        return self._model.frame_length / self.sampling_rate

    def provenance(self) -> dict[str, Any]:
        """Everything that decides the output: the settings, and a hash of the weights."""
        model = {"extractor": self.name, "model": self.config.model, "weights": self._model.weights}
        precision = getattr(self.config, "precision", "float32")
        lowered = {} if precision == "float32" else {"precision": precision}  # Stored data without it is float32.
        return {**model, "frame_shift": self.frame_shift, **self._settings(), **lowered}

    def encode(self, samples: Any, sampling_rate: int) -> np.ndarray:
        """Every frame of one clip, as ``(frames, feature_dim)``.

        :param samples: an array or tensor, ``(samples,)`` or ``(channels, samples)``. Channels are averaged.
        """
        return self.encode_batch([samples], sampling_rate)[0]

    def encode_batch(self, clips: Sequence[Any], sampling_rate: int, *, stored: bool = False) -> list[np.ndarray]:
        """:meth:`encode` for clips of any lengths. No clip affects another's result.

        :param stored: give the data type that is written to disk, if the extractor stores a smaller one.
        """
        mono = [to_mono(clip) for clip in clips]
        if sampling_rate != self.sampling_rate:
            mono = [resample(clip, sampling_rate, self.sampling_rate) for clip in mono]
        return self._encode(mono, stored)

    def _encode(self, clips: list[np.ndarray], stored: bool) -> list[np.ndarray]:
        return self._model.encode(clips)

    def extract(self, samples: Any, sampling_rate: int) -> Any:
        """:meth:`encode`, with Lhotse's number of frames. A tensor gives a tensor."""
        features = self._extract([samples], sampling_rate, self.frame_shift)[0]
        return torch.from_numpy(features) if isinstance(samples, torch.Tensor) else features

    def extract_batch(self, samples: Any, sampling_rate: int, lengths: Any = None) -> Any:
        """:meth:`extract` for a list of clips, or for a padded ``(batch, samples)`` array with ``lengths``.

        A list gives a list. An array gives one stacked array if the lengths are equal.
        """
        if getattr(samples, "ndim", None) == 1:
            return self.extract(samples, sampling_rate)
        clips = list(samples)
        if lengths is not None:
            clips = [clip[..., : int(length)] for clip, length in zip(clips, lengths, strict=True)]
        features: list[Any] = self._extract(clips, sampling_rate, self.frame_shift)
        as_tensors = any(isinstance(clip, torch.Tensor) for clip in clips)
        if hasattr(samples, "ndim") and len({len(each) for each in features}) == 1:
            return torch.from_numpy(np.stack(features)) if as_tensors else np.stack(features)
        return [torch.from_numpy(each) for each in features] if as_tensors else features

    def extract_from_samples_and_store(
        self,
        samples: np.ndarray,
        storage: FeaturesWriter,
        sampling_rate: int,
        offset: float = 0,
        channel: int | list[int] | None = None,
        augment_fn: Any = None,
    ) -> Features:
        """As in Lhotse, but also at rates where a frame is not a whole number of samples, such as 22,050 Hz."""
        if augment_fn is not None:
            samples = augment_fn(samples, sampling_rate)
        frame_shift = _whole_sample_shift(self.frame_shift, sampling_rate)
        features = self._extract([samples], sampling_rate, frame_shift, stored=True)[0]
        manifest = Features(
            type=self.name,
            num_frames=features.shape[0],
            num_features=features.shape[1],
            frame_shift=frame_shift,
            sampling_rate=sampling_rate,
            start=offset,
            duration=round(samples.shape[-1] / sampling_rate, ndigits=8),
            channels=channel,
            storage_type=storage.name,
            storage_path=str(storage.storage_path),
            storage_key=store_feature_array(features, storage),
        )
        validate_features(manifest, feats_data=features)
        return manifest

    def _extract(
        self, clips: Sequence[Any], sampling_rate: int, frame_shift: float, stored: bool = False
    ) -> list[np.ndarray]:
        resampled, lengths = [], []
        for clip in map(to_mono, clips):
            samples = resample(clip, sampling_rate, self.sampling_rate)
            lengths.append(compute_num_frames_from_samples(len(clip), frame_shift, sampling_rate))
            # Lhotse rounds the hop to whole samples, so on a long clip it can expect frames past the end.
            short = (lengths[-1] - 1) * self._model.frame_length + 1 - len(samples)
            resampled.append(np.pad(samples, (0, short)) if short > 0 else samples)
        return [array[:length] for array, length in zip(self._encode(resampled, stored), lengths, strict=True)]


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a setting that is not one of the texts in the ``Literal`` type ``choices``."""
    if not isinstance(value, str) or value not in get_args(choices):
        *others, last = (f'"{choice}"' for choice in get_args(choices))
        raise ConfigError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def _whole_sample_shift(frame_shift: float, sampling_rate: int) -> float:
    """The next shift that is a whole number of samples by Lhotse's test, which rounding errors can fail."""
    hops = count(round(frame_shift * sampling_rate))
    return next(each / sampling_rate for each in hops if round(each / sampling_rate * sampling_rate, 12) == each)
