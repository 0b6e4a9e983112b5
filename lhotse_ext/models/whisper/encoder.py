"""A loaded Whisper encoder: clips of any length to the reference's values for their own frames."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from whisper.audio import N_SAMPLES, N_SAMPLES_PER_TOKEN, SAMPLE_RATE

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.cpu.checking import can_trust, deviation, probe_signal
from lhotse_ext.models.devices import in_batches
from lhotse_ext.models.sources import weights_hash
from lhotse_ext.models.whisper import fused
from lhotse_ext.models.whisper.batched import BatchedEncoder
from lhotse_ext.models.whisper.checkpoint import load_encoder
from lhotse_ext.models.whisper.windows import FULL, Window, count_frames

_FIT_MARGIN_FRAMES = 100  # 2 s. Whisper keeps summaries in silent frames, and drifts without any.
# The layers and width of whisper-small, the largest model on which `fit` is known to stay near `full`.
_FIT_DEPTH = 12
_FIT_WIDTH = 768

_Encoder = fused.FusedEncoder | BatchedEncoder

_log = logging.getLogger(__name__)


class WhisperEncoder:
    """The encoder on one device, with the fastest forward pass that runs there.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :param layer: an index into transformers' ``hidden_states``.
    :param fit: encode each clip and a margin, instead of a whole 30 s window.
    :param precision: the data type of the layers' matrix products.
    :param backend: ``"torch"``, or else the kernels are used wherever they apply.
    :param spacing: keep one in so many frames of the padding.
    """

    sampling_rate = SAMPLE_RATE
    frame_length = N_SAMPLES_PER_TOKEN

    def __init__(
        self,
        name: str,
        device: torch.device,
        layer: int = -1,
        fit: bool = False,
        precision: str = "float32",
        backend: str = "auto",
        spacing: int = 1,
    ) -> None:
        model = load_encoder(name)
        depth = len(model.blocks)
        if not -depth - 1 <= layer <= depth:
            raise ConfigError(f"{name!r} has layers 0 to {depth} (-1 is the last); layer {layer} is not one.")
        if len(model.positional_embedding) != FULL or model.conv1.in_channels not in (80, 128):
            raise ConfigError(f"{name!r} is not a standard Whisper, with 30 s windows of 80 or 128 mel bins.")
        self.weights = weights_hash(model)
        self.width: int = model.conv1.out_channels
        if fit and (depth > _FIT_DEPTH or self.width > _FIT_WIDTH):
            _log.warning(
                'window="fit" drifts far on models as large as %r: on the large encoder, the mean cosine to "full" is '
                'only 0.77 to 0.88. Use window="thin", which is nearly as fast and stays above 0.99.',
                name,
            )
        self.layer = layer % (depth + 1)
        if self.layer < depth:
            model.blocks, model.ln_post = model.blocks[: self.layer], None
        self._model = model.to(device)
        self._margin = _FIT_MARGIN_FRAMES if fit else FULL
        self._spacing = spacing
        self._plain = BatchedEncoder(self._model, precision)
        self._can_fuse = (device.type, precision) == ("cpu", "float32") and backend != "torch" and fused.supported()

    @cached_property
    def _encoder(self) -> _Encoder:
        plain = self._plain
        if not self._can_fuse:
            return plain
        fast = fused.FusedEncoder(self._model)
        probe = [Window(probe_signal(SAMPLE_RATE // 2), _FIT_MARGIN_FRAMES, self._spacing)]
        return fast if can_trust("Whisper", lambda: deviation(*fast.encode(probe), *plain.encode(probe))) else plain

    def encode(self, clips: Sequence[np.ndarray], dtype: str = "float32") -> list[np.ndarray]:
        """``(ceil(samples / 320), width)`` for each float32 mono clip at 16 kHz.

        A clip over 30 s is encoded in consecutive windows, each as the reference would encode it alone.
        """
        results = [np.empty((count_frames(len(clip)), self.width), dtype) for clip in clips]
        windows, targets = [], []
        for clip, result in zip(clips, results, strict=True):
            for start in range(0, len(clip), N_SAMPLES):
                target = result[count_frames(start) : count_frames(start + N_SAMPLES)]
                frames = min(len(target) + self._margin, FULL)
                windows.append(Window(clip[start : start + N_SAMPLES], frames, self._spacing))
                targets.append(target)

        def run(batch: list[int]) -> Iterator[np.ndarray]:
            return map(_store, self._encoder.encode([windows[i] for i in batch]), [targets[i] for i in batch])

        in_batches([window.frames for window in windows], self._encoder.batch_frames, run, self._lower_limit)
        return results

    def _lower_limit(self, frames: int) -> None:
        self._encoder.batch_frames = frames


def _store(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Copy ``values`` into ``target``, unless they do not fit its data type."""
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise DataError("Whisper's output is not finite. Check the audio's scale, the weights and the precision.")
    if largest > np.finfo(target.dtype).max:
        raise DataError(f"Whisper's output reaches {largest:.3g}, beyond {target.dtype}. Set dtype to float32.")
    torch.from_numpy(target).copy_(torch.from_numpy(values))  # numpy's own cast to float16 is not vectorised.
    return target
