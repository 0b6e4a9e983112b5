from dataclasses import dataclass

import numpy as np
from lhotse.features.base import register_extractor

from lhotse_ext import ModelConfig, ModelExtractor, OutputSpec


@dataclass
class MuLawConfig(ModelConfig):
    levels: int = 64


@register_extractor
class MuLaw(ModelExtractor):
    """Telephone audio, with a code for each sample and 40 samples in a frame."""

    name = "mu-law"
    config_type = MuLawConfig

    def load_model(self):  # A neural codec would load self.config.model onto self.device here.
        steps = np.linspace(-1, 1, self.config.levels)
        return np.sign(steps) * (256 ** np.abs(steps) - 1) / 255

    def describe_output(self):
        return OutputSpec(sampling_rate=8000, frame_length=40, dimension=40, codebook_size=self.config.levels)

    def encode_clips(self, clips):
        borders = (self.model[1:] + self.model[:-1]) / 2
        padded = [np.pad(clip, (0, -len(clip) % 40)) for clip in clips]
        return [np.searchsorted(borders, clip).reshape(-1, 40) for clip in padded]

    def decode_codes(self, codes):
        return self.model[codes].ravel()
