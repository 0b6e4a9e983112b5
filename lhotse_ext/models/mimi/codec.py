"""A loaded Mimi checkpoint: audio to frames of codes, and back, in memory that does not grow with the clip."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch

from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extras import require
from lhotse_ext.models.devices import in_batches
from lhotse_ext.models.mimi.attention import TransformerStream
from lhotse_ext.models.mimi.convolutions import ConvolutionStream
from lhotse_ext.models.pretrained import load_pretrained
from lhotse_ext.models.sources import ModelSource, weights_hash

_STRETCH_FRAMES = 128  # About 10 s pass through the model at a time.
_CPU_PIECE_FRAMES = 8  # The first layers hold 6 MB for a second of audio, so they take less and stay in the cache.
_GPU_BATCH_SECONDS = 160
_REMEDY = "Pass kyutai/mimi, or a folder with its config.json and model.safetensors."


class MimiCodec:
    """Mimi on one device. Call it inside ``exact_inference``.

    :param name: a hub name or a checkpoint folder.
    :param codebooks: how many codebooks encode a frame.
    """

    def __init__(self, name: str, device: torch.device, codebooks: int) -> None:
        model = _load(ModelSource(name, _REMEDY)).to(device)
        self._config = config = model.config
        if not config.num_semantic_quantizers <= codebooks <= config.num_quantizers:
            raise ConfigError(
                f"codebooks must be from {config.num_semantic_quantizers} to {config.num_quantizers} for {name!r}, "
                f"not {codebooks}."
            )
        # Releases of transformers nest these parts differently, so they are found by their own names and types.
        by_name = {path.rpartition(".")[2]: module for path, module in model.named_modules()}
        by_type = {type(module).__name__: module for module in model.modules()}
        self._encoder, self._decoder = by_type["MimiEncoder"], by_type["MimiDecoder"]
        self._encoder_transformer = by_name["encoder_transformer"]
        self._decoder_transformer = by_name["decoder_transformer"]
        self._downsample, self._upsample = by_name["downsample"], by_name["upsample"]
        self._quantizer = model.quantizer
        self._device, self._codebooks = device, codebooks

        self.sampling_rate: int = config.sampling_rate
        self.frame_length: int = math.prod(config.upsampling_ratios) * self._downsample.conv.stride[0]
        self.codebook_size: int = config.codebook_size
        self.weights = weights_hash(self._encoder, self._encoder_transformer, self._downsample, self._quantizer)
        #: The most samples in a padded batch. A CPU gains nothing from batches, and encodes each clip alone.
        self.batch_samples = 0 if device.type == "cpu" else _GPU_BATCH_SECONDS * self.sampling_rate

    def encode(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Int16 ``(ceil(samples / frame_length), codebooks)`` for each float32 mono clip at the model's rate."""
        lengths = [len(clip) for clip in clips]
        return in_batches(lengths, self.batch_samples, lambda batch: self._encode_together([clips[i] for i in batch]))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        """Float32 audio of :attr:`frame_length` samples for each frame of int64 ``(frames, codebooks)`` codes."""
        convolutions, transformer = ConvolutionStream(), TransformerStream(self._decoder_transformer, self._config)
        audio = np.empty((len(codes), self.frame_length), np.float32)
        for first in range(0, len(codes), _STRETCH_FRAMES):
            stretch = slice(first, first + _STRETCH_FRAMES)
            x = self._quantizer.decode(torch.from_numpy(codes[stretch].T[None]).to(self._device))
            x = transformer.run(convolutions.run([self._upsample], x))
            audio[stretch] = convolutions.run(self._decoder.layers, x).reshape(-1, self.frame_length).cpu().numpy()
        return audio.ravel()

    def _encode_together(self, clips: list[np.ndarray]) -> list[np.ndarray]:
        convolutions, transformer = ConvolutionStream(), TransformerStream(self._encoder_transformer, self._config)
        frames = [math.ceil(len(clip) / self.frame_length) for clip in clips]
        codes = np.empty((len(clips), max(frames), self._codebooks), np.int16)
        for first in range(0, max(frames), _STRETCH_FRAMES):
            last = min(first + _STRETCH_FRAMES, max(frames))
            x = self._convolve(convolutions, clips, first, last)
            x = convolutions.run([self._downsample], transformer.run(x), self._filled(clips, first, last))
            if not x.square().sum(1).isfinite().all():
                raise DataError("Mimi's activations are not finite. Check the audio's scale and the weights.")
            codes[:, first:last] = self._quantizer.encode(x, self._codebooks).permute(1, 2, 0).cpu().numpy()
        return [each[:count] for each, count in zip(codes, frames, strict=True)]

    def _convolve(self, stream: ConvolutionStream, clips: list[np.ndarray], first: int, last: int) -> torch.Tensor:
        """The convolutional encoder's output for the frames from ``first`` up to ``last``."""
        layers = list(self._encoder.layers)
        # The first half has few weights and many steps. The second half has the opposite, and needs long pieces.
        early, late = layers[: len(layers) // 2], layers[len(layers) // 2 :]
        step = _CPU_PIECE_FRAMES if self._device.type == "cpu" else _STRETCH_FRAMES
        pieces = []
        for start in range(first, last, step):
            end = min(start + step, last)
            pieces.append(stream.run(early, self._samples(clips, start, end), self._filled(clips, start, end)))
        return stream.run(late, torch.cat(pieces, -1), self._filled(clips, first, last))

    def _samples(self, clips: list[np.ndarray], first: int, last: int) -> torch.Tensor:
        """``(batch, 1, samples)`` for the frames from ``first`` up to ``last``, with zeros after a clip's end."""
        batch = np.zeros((len(clips), 1, (last - first) * self.frame_length), np.float32)
        for row, clip in zip(batch, clips, strict=True):
            samples = clip[first * self.frame_length : last * self.frame_length]
            row[0, : len(samples)] = samples
        return torch.from_numpy(batch).to(self._device)

    def _filled(self, clips: list[np.ndarray], first: int, last: int) -> list[Fraction]:
        """Where each clip ends, as a share of the frames from ``first`` up to ``last``."""
        return [(Fraction(len(clip), self.frame_length) - first) / (last - first) for clip in clips]


def _load(source: ModelSource) -> Any:
    transformers = require("transformers", "mimi", "Mimi")
    if source.config().get("model_type") != "mimi":
        raise source.error("its config.json does not describe a Mimi model")
    model = load_pretrained(transformers.MimiModel, source)
    config = model.config
    is_causal = config.use_causal_conv and config.pad_mode == "constant" and config.trim_right_ratio == 1
    if not is_causal or config.audio_channels != 1 or config.num_key_value_heads != config.num_attention_heads:
        raise source.error("it is not built like the published model, which is causal, mono and padded with zeros")
    return model
