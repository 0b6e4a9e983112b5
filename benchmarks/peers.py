"""Other ways to run the two encoders. Each loader returns a function from a clip to its array."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import whisper

from lhotse_ext.models.snac.codec import SNAC, SnacCodec
from lhotse_ext.models.snac.layout import to_frames
from lhotse_ext.models.sources import ModelSource
from lhotse_ext.models.whisper.checkpoint import load_encoder
from lhotse_ext.models.whisper.windows import count_frames

Encode = Callable[[np.ndarray], np.ndarray]


def snac_package(model: str, device: str = "cpu") -> Encode:
    snac = SNAC.from_pretrained(model).to(device)

    def encode(clip: np.ndarray) -> np.ndarray:
        levels = snac.encode(torch.from_numpy(clip)[None, None].to(device))
        return to_frames([codes[0].cpu().numpy() for codes in levels], snac.vq_strides)

    return encode


def snac_onnx(model: str, scratch: Path) -> Encode:
    """With weight norm folded, and one graph for every length."""
    codec = SnacCodec(model, torch.device("cpu"))
    snac, frame = codec.model, codec.frame_length
    snac.forward = lambda audio: tuple(snac.quantizer(snac.encoder(audio))[1])
    # The package's Snake is compiled with a reshape, which is exported wrongly.
    with patch("snac.layers.snake", lambda x, alpha: x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x).square()):
        _export(snac, torch.zeros(1, 1, frame), scratch / "snac.onnx", dynamic_axes={"x": {2: "time"}})
    run = _onnx(scratch / "snac.onnx")
    return lambda clip: to_frames(
        [x[0] for x in run(np.pad(clip, (0, -len(clip) % frame))[None, None])], snac.vq_strides
    )


def openai_whisper(model: str) -> Encode:
    return _whisper(model, load_encoder(model))  # openai-whisper's own module, with the hub's weights.


def transformers_whisper(model: str) -> Encode:
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(model, dtype=torch.float32).encoder
    return _whisper(model, lambda mel: encoder(mel).last_hidden_state)


def export_whisper(model: str, scratch: Path) -> Path:
    """Write openai-whisper's module for ONNX Runtime.

    transformers' module, and ONNX Runtime's fused attention, are both slower.
    """
    encoder = load_encoder(model)
    _export(encoder, torch.zeros(1, encoder.conv1.in_channels, 3000), scratch / "whisper.onnx")
    return scratch / "whisper.onnx"


def whisper_onnx(model: str, exported: Path) -> Encode:
    run = _onnx(exported)
    return _whisper(model, lambda mel: torch.from_numpy(run(mel.numpy())[0]))


def convert_whisper(model: str, scratch: Path) -> str:
    """Write the model for CTranslate2."""
    import ctranslate2

    return ctranslate2.converters.TransformersConverter(model).convert(str(scratch / "ctranslate2"), force=True)


def whisper_ctranslate2(model: str, converted: str, compute_type: str = "float32") -> Encode:
    import ctranslate2

    loaded = ctranslate2.models.Whisper(converted, compute_type=compute_type, intra_threads=torch.get_num_threads())
    view = ctranslate2.StorageView.from_array
    return _whisper(model, lambda mel: torch.tensor(np.asarray(loaded.encode(view(mel.numpy())))))


def _whisper(model: str, encoder: Callable[[torch.Tensor], torch.Tensor]) -> Encode:
    """Every peer gets openai-whisper's spectrogram."""
    bins = ModelSource(model, "").config()["num_mel_bins"]

    def encode(clip: np.ndarray) -> np.ndarray:
        mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(clip), bins)
        return encoder(mel[None])[0, : count_frames(len(clip))].numpy()

    return encode


def _export(module: torch.nn.Module, example: torch.Tensor, path: Path, **options: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About tracing. The outputs are compared with the reference's.
        torch.onnx.export(module, (example,), str(path), dynamo=False, opset_version=20, input_names=["x"], **options)


def _onnx(path: Path) -> Callable[[np.ndarray], list]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})
