"""A loaded Whisper encoder: clips of any length to the reference's values for their own frames."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from whisper.audio import N_SAMPLES, N_SAMPLES_PER_TOKEN, SAMPLE_RATE
from whisper.model import AudioEncoder

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.models.cpu.compiling import can_trust, deviation, probe_signal, try_kernels
from lhotse_ext.models.devices import in_batches
from lhotse_ext.models.sources import weights_hash
from lhotse_ext.models.whisper import fused
from lhotse_ext.models.whisper.batched import BatchedEncoder
from lhotse_ext.models.whisper.checkpoint import load_encoder
from lhotse_ext.models.whisper.windows import FULL, Window, count_frames

_PROBE_FRAMES = 100  # The kernels are tried on a short window, which is quick.
_CHECKED_WINDOWS = 4  # Of the first batch, in half precision.
_MOST_STEPS = 20  # The median frame's error, in rounding steps of the precision. Whisper tiny and base give about 1.
_INT16_STEP = 2**-10  # As float16's. On the test signal, whisper-tiny is half a step off and the large encoder two.
_WITHOUT_INT16 = "To do without int16, choose another --precision, with --overwrite if the folder was begun in it."


class WhisperEncoder:
    """The encoder on one device, with the fastest forward pass that runs there.

    :param name: a hub name, a transformers folder or an openai ``.pt`` file.
    :param layer: an index into transformers' ``hidden_states``.
    :param precision: the data type of the layers' matrix products. Only the CPU kernels have ``"int16"``.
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
        precision: str = "float32",
        backend: str = "auto",
        spacing: int = 1,
    ) -> None:
        if precision == "int16":
            _require_kernels(device, backend)
        model = load_encoder(name, as_stored=True)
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
        self._name, self._precision, self._spacing = name, precision, spacing
        self._is_half = precision in ("float16", "bfloat16")
        self._is_checked = not self._is_half
        if precision == "int16":
            self._take_int16(model)
            return
        for module in model.blocks.modules():
            if isinstance(module, torch.nn.Linear):
                module.to(device, getattr(torch, precision))
        self._model = model.to(device)
        self._float32 = BatchedEncoder(self._model)
        self._can_fuse = device.type == "cpu" and backend != "torch" and fused.supported()

    @cached_property
    def _encoder(self) -> fused.FusedEncoder | BatchedEncoder:
        if self._is_half:
            return BatchedEncoder(self._model, self._precision)
        plain = self._float32
        if not self._can_fuse:
            return plain
        fast, probe = fused.FusedEncoder(self._model), self._probe()
        return fast if can_trust("Whisper", lambda: deviation(*fast.encode(probe), *plain.encode(probe))) else plain

    def encode(self, clips: Sequence[np.ndarray], dtype: str = "float32") -> list[np.ndarray]:
        """``(ceil(samples / 320), width)`` for each float32 mono clip at 16 kHz.

        A clip over 30 s is encoded in consecutive windows, each as the reference would encode it alone.

        :raises ConfigError: half precision is not close to float32 with this model on this device.
        """
        results = [np.empty((count_frames(len(clip)), self.width), dtype) for clip in clips]
        work = [
            (Window(clip[start : start + N_SAMPLES], self._spacing), result[count_frames(start) :][:FULL])
            for clip, result in zip(clips, results, strict=True)
            for start in range(0, len(clip), N_SAMPLES)
        ]
        work.sort(key=lambda each: -each[0].kept)  # Also `full` computes less for a batch of short clips.

        def run(batch: list[int]) -> Iterator[bool]:
            windows, targets = zip(*(work[i] for i in batch), strict=True)
            return map(self._store, self._encoder.encode(windows), windows, targets)

        frames = [self._encoder.frames_of(window) for window, _ in work]
        in_own_precision = in_batches(frames, self._encoder.batch_frames, run, self._lower_limit)
        if any(in_own_precision) and not self._is_checked:
            self._check_precision(list(compress(work, in_own_precision))[:_CHECKED_WINDOWS])
        return results

    def _lower_limit(self, frames: int) -> None:
        self._encoder.batch_frames = frames

    def _store(self, values: np.ndarray, window: Window, target: np.ndarray) -> bool:
        """Copy ``values`` into ``target``. If they overflowed in half precision, float32's take their place.

        :return: whether ``values`` themselves were stored.
        """
        largest = _largest(values)
        overflowed = self._is_half and not np.isfinite(largest)
        if overflowed:
            (values,) = self._float32.encode([window])
            largest = _largest(values)
        if not np.isfinite(largest):
            raise DataError("Whisper's output is not finite. Check the audio's scale, the weights and the precision.")
        if largest > np.finfo(target.dtype).max:
            raise DataError(f"Whisper's output reaches {largest:.3g}, beyond {target.dtype}. Set dtype to float32.")
        torch.from_numpy(target).copy_(torch.from_numpy(values))  # numpy's own cast to float16 is not vectorised.
        return not overflowed

    def _check_precision(self, work: Sequence[tuple[Window, np.ndarray]]) -> None:
        exact = [next(self._float32.encode([window])) for window, _ in work]
        if fault := _distance([found for _, found in work], exact, torch.finfo(getattr(torch, self._precision)).eps):
            raise ConfigError(
                f"In {self._precision}, {self._name!r} is {fault}. "
                "Pass --precision float32 --overwrite, or set precision to float32."
            )
        self._is_checked = True

    def _probe(self) -> list[Window]:
        return [Window(probe_signal(SAMPLE_RATE // 2), self._spacing, _PROBE_FRAMES)]

    def _take_int16(self, model: AudioEncoder) -> None:
        """Convert the weights. They are checked now, and not on the first batch, so that ``model`` need not be kept."""
        probe = self._probe()
        exact = list(BatchedEncoder(model).encode(probe))
        if not np.isfinite(exact).all():
            raise ConfigError(
                f"{self._name!r} gives values that are not finite, even in float32. "
                "Check that its training did not diverge."
            )

        def find_fault() -> str | None:
            self._encoder = fused.Int16Encoder(model)
            found = list(self._encoder.encode(probe))
            if not np.isfinite(found).all():
                return f"{self._name!r} overflows on a test signal"
            fault = _distance(found, exact, _INT16_STEP)
            return fault and f"on a test signal, {self._name!r} is {fault}"

        if fault := try_kernels(find_fault):
            raise ConfigError(f"The CPU kernels cannot compute in int16: {fault}. {_WITHOUT_INT16}")


def _require_kernels(device: torch.device, backend: str) -> None:
    if device.type != "cpu":
        obstacle = f"the device is {device}. Pass --device cpu to keep it"
    elif backend == "torch":
        obstacle = "the backend is torch. Set backend to auto to keep it"
    elif not fused.supported():
        obstacle = "they need an x86-64 processor with AVX2"
    else:
        return
    raise ConfigError(f"Only the CPU kernels compute in int16, but {obstacle}. {_WITHOUT_INT16}")


def _distance(found: list[np.ndarray], exact: list[np.ndarray], step: float) -> str | None:
    """Say how far windows are from float32, or return None if rounding by ``step`` explains it.

    It goes by the median, as single frames move far in sound runs too.
    """
    ours, theirs = np.concatenate(found), np.concatenate(exact)
    error = np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1))
    if error <= _MOST_STEPS * step:
        return None
    return f"{error:.1%} from its values in float32, which is more than rounding explains"


def _largest(values: np.ndarray) -> float:
    return max(values.max(), -values.min())
