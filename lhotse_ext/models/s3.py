"""The S3 speech tokenizer, version 2, as Chatterbox and CosyVoice 2 use it. The ``s3tokenizer`` package runs it."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extras import require
from lhotse_ext.files import user_path
from lhotse_ext.models.devices import exact_inference, in_batches
from lhotse_ext.models.mel import HOP, SAMPLING_RATE, WINDOW
from lhotse_ext.models.sources import ModelSource, read_tensors, weights_hash

_FRAMES_PER_TOKEN = 4
_WINDOW_TOKENS = 750  # 30 s, the most that the model takes.
_CONTEXT_TOKENS = 50  # At an inner edge of a window these give context, and the neighbour's tokens are kept.
_GPU_BATCH_FRAMES = 16 * _WINDOW_TOKENS * _FRAMES_PER_TOKEN
_HEAD_WIDTH = 64  # The package's rotary positions are made for this.
_PREFIX = "tokenizer."
_REMEDY = (
    "Pass ResembleAI/chatterbox, a folder with s3gen.safetensors, that file, a saved state_dict() of "
    "S3TokenizerV2, or CosyVoice 2's speech_tokenizer_v2.onnx."
)


class S3Tokenizer:
    """The tokenizer on one device.

    :param name: a hub name, a folder with Chatterbox's ``s3gen.safetensors``, or a file of weights.
    """

    sampling_rate = SAMPLING_RATE
    frame_length = HOP * _FRAMES_PER_TOKEN
    codebook_size = 3**8

    def __init__(self, name: str, device: torch.device) -> None:
        tensors = _read_weights(name)
        self.untrained = "untrained" in tensors
        try:
            width = len(tensors["encoder.conv1.weight"])
            network = new_network(width, sum(key.endswith(".attn_ln.weight") for key in tensors))
            network.load_state_dict({key: tensors[key] for key in network.state_dict()})
        except (KeyError, RuntimeError) as error:
            raise ConfigError(f"{name!r} is not an S3 v2 tokenizer ({error!r:.200}). {_REMEDY}") from error
        self.weights = weights_hash(network)
        self._network, self._device = network.eval().to(device), device
        # One window fills a CPU, and its tokens are then the same in any company.
        self.batch_frames = 0 if device.type == "cpu" else _GPU_BATCH_FRAMES

    def encode(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Int16 ``(ceil(floor(samples / 160) / 4), 1)`` for each float32 mono clip at 16 kHz."""
        package = _package()
        if any(len(clip) < WINDOW for clip in clips):
            raise DataError("The clip is shorter than the 25 ms that S3 needs. Remove it.")
        with exact_inference(self._device):
            mels = [package.log_mel_spectrogram(torch.tensor(clip), device=self._device) for clip in clips]
            results = [np.empty((count_tokens(len(clip)), 1), np.int16) for clip in clips]
            windows = [each for mel, result in zip(mels, results, strict=True) for each in _windows(mel, result)]
            pieces = [mel for mel, _, _ in windows]
            lengths = [mel.shape[1] for mel in pieces]
            rows = in_batches(lengths, self.batch_frames, lambda batch: self._quantize([pieces[i] for i in batch]))
        for (_, skipped, target), row in zip(windows, rows, strict=True):
            target[:, 0] = row[skipped : skipped + len(target)]
        return results

    def _quantize(self, mels: list[torch.Tensor]) -> list[np.ndarray]:
        """Each one's codes, followed by those of its padding."""
        padded, lengths = _package().padding(mels)
        return list(self._network.quantize(padded, lengths.to(self._device))[0].cpu().numpy())


def count_tokens(num_samples: int) -> int:
    return -(-(num_samples // HOP) // _FRAMES_PER_TOKEN)


def new_network(width: int, layers: int) -> Any:
    """The package's ``S3TokenizerV2`` with random weights. The published one has width 1280 and 6 layers."""
    config = _package().model_v2.ModelConfig(
        n_audio_state=width, n_audio_head=width // _HEAD_WIDTH, n_audio_layer=layers
    )
    with torch.random.fork_rng(devices=[]):
        return _package().S3TokenizerV2("speech_tokenizer_v2_25hz", config)


def _windows(mel: torch.Tensor, tokens: np.ndarray) -> Iterator[tuple[torch.Tensor, int, np.ndarray]]:
    """For each window: its mel, how many of its tokens to skip, and the part of ``tokens`` that the next fill.

    These are the package's own windows, but for a needless last one with which it loses up to 2 s of the clip.
    """
    for start in range(0, max(1, len(tokens) - 2 * _CONTEXT_TOKENS), _WINDOW_TOKENS - 2 * _CONTEXT_TOKENS):
        skipped, end = _CONTEXT_TOKENS if start else 0, start + _WINDOW_TOKENS
        kept = tokens[start + skipped : end if end >= len(tokens) else end - _CONTEXT_TOKENS]
        yield mel[:, start * _FRAMES_PER_TOKEN : end * _FRAMES_PER_TOKEN], skipped, kept


def _package() -> ModuleType:
    return require("s3tokenizer", "s3", "Computing S3 tokens")


def _read_weights(name: str) -> dict[str, torch.Tensor]:
    package, path = _package(), user_path(name)
    if not path.is_file():
        files = ["s3gen.safetensors", "s3gen_meanflow.safetensors"]  # The second is Turbo's.
        tensors = ModelSource(name, _REMEDY).tensors(files, lambda key: key.startswith(_PREFIX))
    elif path.suffix == ".onnx":
        try:
            tensors = package.onnx2torch(str(path))
        except Exception as error:  # protobuf's and onnx's own types.
            raise ConfigError(f"{path} is damaged ({error!r:.200}). Download or copy it again.") from error
    else:
        tensors = read_tensors(path, lambda key: key.startswith((_PREFIX, "encoder.", "quantizer.")))
    return {key.removeprefix(_PREFIX): value for key, value in tensors.items()}
