"""A loaded Whisper encoder: clips of any length to the reference's values for their own frames."""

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
# Whisper magnifies rounding in a few frames, the more often the longer the speech, so that sums in any order but
# torch's can end over 1e-3 from the reference. Up to this much audio in a window, that is rare.
_LONGEST_FUSED = 12 * SAMPLE_RATE

_Encoder = fused.FusedEncoder | BatchedEncoder


class WhisperEncoder:
    """The encoder on one device, with the fastest forward pass that runs there.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :param layer: an index into transformers' ``hidden_states``.
    :param fit: encode each clip and a margin, instead of a whole 30 s window.
    :param precision: the data type of the layers' matrix products.
    :param backend: on a CPU, ``"kernels"``, ``"torch"``, or ``"auto"``: the kernels except for long ``full`` windows.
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
    ) -> None:
        model = load_encoder(name)
        depth = len(model.blocks)
        if not -depth - 1 <= layer <= depth:
            raise ConfigError(f"{name!r} has layers 0 to {depth} (-1 is the last); layer {layer} is not one.")
        if len(model.positional_embedding) != FULL or model.conv1.in_channels not in (80, 128):
            raise ConfigError(f"{name!r} is not a standard Whisper, with 30 s windows of 80 or 128 mel bins.")
        self.weights = weights_hash(model)
        self.width: int = model.conv1.out_channels
        self.layer = layer % (depth + 1)
        if self.layer < depth:
            model.blocks, model.ln_post = model.blocks[: self.layer], None
        self._model = model.to(device)
        self._margin = _FIT_MARGIN_FRAMES if fit else FULL
        self._longest_fused = N_SAMPLES if fit or backend == "kernels" else _LONGEST_FUSED
        self._plain = BatchedEncoder(self._model, precision)
        self._can_fuse = (device.type, precision) == ("cpu", "float32") and backend != "torch" and fused.supported()

    @cached_property
    def _encoder(self) -> _Encoder:
        plain = self._plain
        if not self._can_fuse:
            return plain
        fast, probe = fused.FusedEncoder(self._model), [Window(probe_signal(SAMPLE_RATE // 2), _FIT_MARGIN_FRAMES)]
        return fast if can_trust("Whisper", lambda: deviation(*fast.encode(probe), *plain.encode(probe))) else plain

    def encode(self, clips: Sequence[np.ndarray], dtype: str = "float32") -> list[np.ndarray]:
        """``(ceil(samples / 320), width)`` for each float32 mono clip at 16 kHz.

        A clip over 30 s is encoded in consecutive windows, each as the reference would encode it alone.
        """
        results = [np.empty((count_frames(len(clip)), self.width), dtype) for clip in clips]
        work: dict[_Encoder, list[tuple[Window, np.ndarray]]] = {}
        for clip, result in zip(clips, results, strict=True):
            for start in range(0, len(clip), N_SAMPLES):
                target = result[count_frames(start) : count_frames(start + N_SAMPLES)]
                window = Window(clip[start : start + N_SAMPLES], min(len(target) + self._margin, FULL))
                encoder = self._encoder if len(window.samples) <= self._longest_fused else self._plain
                work.setdefault(encoder, []).append((window, target))
        for encoder, pairs in work.items():
            _fill(encoder, pairs)
        return results


def _fill(encoder: _Encoder, pairs: list[tuple[Window, np.ndarray]]) -> None:
    """Encode each window into its array."""

    def start(batch: list[int]) -> Iterator[np.ndarray]:
        windows, targets = zip(*(pairs[i] for i in batch), strict=True)
        return map(_store, encoder.encode(windows), targets)

    in_batches([window.frames for window, _ in pairs], encoder.batch_frames, start)


def _store(values: np.ndarray, target: np.ndarray) -> np.ndarray:
    largest = max(values.max(), -values.min())
    if not np.isfinite(largest):
        raise DataError("Whisper's output is not finite. Check the audio's scale, the weights and the precision.")
    if largest > np.finfo(target.dtype).max:
        raise DataError(f"Whisper's output reaches {largest:.3g}, beyond {target.dtype}. Set dtype to float32.")
    torch.from_numpy(target).copy_(torch.from_numpy(values))  # numpy's own cast to float16 is not vectorised.
    return target
