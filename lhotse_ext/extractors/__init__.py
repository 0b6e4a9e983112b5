"""Models as Lhotse ``FeatureExtractor``s. Importing this registers them; weights load on first use."""

from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.snac import SnacExtractor, SnacExtractorConfig
from lhotse_ext.extractors.whisper import WhisperExtractor, WhisperExtractorConfig

__all__ = [
    "ModelExtractor",
    "SnacExtractor",
    "SnacExtractorConfig",
    "WhisperExtractor",
    "WhisperExtractorConfig",
]
