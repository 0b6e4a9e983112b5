"""Silero's voice activity detector, run over many stretches of a recording at once."""

import math
import threading
import warnings

import numpy as np
import torch

from lhotse_ext.extras import require
from lhotse_ext.models.devices import exact_inference

_RATE = 16000
# In frames. The model has a memory, in which it can get stuck on "no speech" for many seconds. So it starts afresh on
# each stretch, half a second early.
_STRETCH, _RUN_IN = 48, 16
# It misses faint speech, and speech between runs of zeros. So it hears the audio at a usual level, with a little noise.
_USUAL_PEAK, _MOST_GAIN, _NOISE = 0.5, 30, 0.002


class SpeechDetector:
    """It runs on the CPU, where that is several times as fast as one frame after the other."""

    frame_length = 512

    def __init__(self) -> None:
        self._lock = threading.Lock()  # The model keeps its memory in itself.
        threads = torch.get_num_threads()
        silero = require("silero_vad", "segment", "Finding speech")
        torch.set_num_threads(threads)  # Importing the package sets them to one.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deprecated")  # Of the calls with which it loads its weights.
            self._model = silero.load_silero_vad()

    def probabilities(self, samples: np.ndarray) -> np.ndarray:
        """The probability of speech in each frame of float32 mono samples at 16 kHz."""
        count = math.ceil(len(samples) / self.frame_length)
        stretch = min(count, _STRETCH)
        shape = (_RUN_IN + math.ceil(count / stretch) * stretch, self.frame_length)
        frames = _NOISE * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        gain = min(_MOST_GAIN, _USUAL_PEAK / max(float(samples.max()), -float(samples.min()), 1e-9))
        frames[_RUN_IN:].view(-1)[: len(samples)].add_(torch.from_numpy(samples), alpha=max(1, gain))
        with self._lock, exact_inference(torch.device("cpu")):
            self._model.reset_states()
            steps = frames.unfold(0, _RUN_IN + stretch, stretch).unbind(2)
            found = torch.cat([self._model(step, _RATE) for step in steps], dim=1)
        return found[:, _RUN_IN:].flatten()[:count].numpy()
