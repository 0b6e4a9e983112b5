"""Models as Lhotse ``FeatureExtractor``s. Importing this registers them; weights load on first use."""

from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.s3 import S3Extractor, S3ExtractorConfig
from lhotse_ext.extractors.snac import SnacExtractor, SnacExtractorConfig
from lhotse_ext.extractors.speaker import SpeakerExtractor, SpeakerExtractorConfig
from lhotse_ext.extractors.whisper import WhisperExtractor, WhisperExtractorConfig

__all__ = [
    "ModelExtractor",
    "S3Extractor",
    "S3ExtractorConfig",
    "SnacExtractor",
    "SnacExtractorConfig",
    "SpeakerExtractor",
    "SpeakerExtractorConfig",
    "WhisperExtractor",
    "WhisperExtractorConfig",
]
