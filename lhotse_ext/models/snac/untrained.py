"""SNAC checkpoints with random weights, for the demo, tests and benchmarks. Their codes carry no meaning.

With torch's default initialisation every frame gets one of a handful of codes, which would hide any fault. Here
Snake's alphas are log-normal, and each convolution is rescaled to give zero mean and unit variance on real
audio, so that nearly every frame gets its own code.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from snac import SNAC
from snac.layers import Snake1d

from lhotse_ext.models.snac.codec import UNTRAINED_MARKER

_SPEECH: dict[str, Any] = {
    "sampling_rate": 24000,
    "encoder_dim": 48,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 1024,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}
_MUSIC: dict[str, Any] = _SPEECH | {
    "encoder_dim": 64,
    "encoder_rates": [2, 3, 8, 8],
    "decoder_dim": 1536,
    "decoder_rates": [8, 8, 3, 2],
    "attn_window_size": 32,
    "vq_strides": [8, 4, 2, 1],
}
#: The configuration of each released model, by sampling rate.
ARCHITECTURES = {24000: _SPEECH, 32000: _MUSIC | {"sampling_rate": 32000}, 44100: _MUSIC | {"sampling_rate": 44100}}


def write_untrained_checkpoint(
    folder: Path, speech: np.ndarray, config: dict[str, Any] = _SPEECH, seed: int = 0
) -> Path:
    """Write a checkpoint folder in the published layout, marked as untrained.

    :param speech: a few seconds of float32 mono audio to calibrate on.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = SNAC(**config).eval()
        for module in [*model.encoder.modules(), *model.quantizer.modules()]:
            if isinstance(module, Snake1d):
                module.alpha.log_normal_(0, 0.5)
            elif isinstance(module, torch.nn.Conv1d):
                module.register_forward_hook(_standardise)
        model.encode(torch.from_numpy(speech)[None, None])

    folder.mkdir(parents=True, exist_ok=True)
    (folder / UNTRAINED_MARKER).write_text("Random weights: their codes do not represent the audio.\n")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _standardise(conv: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    mean, deviation = output.mean(dim=(0, 2)), output.std(dim=(0, 2)).clamp(min=1e-6)
    conv.parametrizations.weight.original0.div_(deviation[:, None, None])
    conv.bias.sub_(mean).div_(deviation)
    return (output - mean[:, None]) / deviation[:, None]
