"""Models as Lhotse ``FeatureExtractor``s. Importing this registers them; weights load on first use."""

from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.extractors.mimi import MimiExtractor, MimiExtractorConfig
from lhotse_ext.extractors.output import OutputSpec
from lhotse_ext.extractors.registry import decoder_for as decoder_for
from lhotse_ext.extractors.s3 import S3Extractor, S3ExtractorConfig
from lhotse_ext.extractors.settings import ModelConfig
from lhotse_ext.extractors.snac import SnacExtractor, SnacExtractorConfig
from lhotse_ext.extractors.speaker import SpeakerExtractor, SpeakerExtractorConfig
from lhotse_ext.extractors.stock import as_model_extractor as as_model_extractor
from lhotse_ext.extractors.whisper import WhisperExtractor, WhisperExtractorConfig

__all__ = [
    "MimiExtractor",
    "MimiExtractorConfig",
    "ModelConfig",
    "ModelExtractor",
    "OutputSpec",
    "S3Extractor",
    "S3ExtractorConfig",
    "SnacExtractor",
    "SnacExtractorConfig",
    "SpeakerExtractor",
    "SpeakerExtractorConfig",
    "WhisperExtractor",
    "WhisperExtractorConfig",
]
