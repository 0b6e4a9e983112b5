"""Whisper embeddings and SNAC codes on Lhotse CutSets.

The names in ``__all__`` are the public interface. Importing the package registers the extractors with Lhotse;
no model library is loaded until an extractor is first used.
"""

from lhotse_ext.corpora import Corpus, CorpusOptions, prepare
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.extraction import extract, relocate
from lhotse_ext.extractors import SnacExtractor, SnacExtractorConfig, WhisperExtractor, WhisperExtractorConfig
from lhotse_ext.fields import load_field

__all__ = [
    "ConfigError",
    "Corpus",
    "CorpusOptions",
    "DataError",
    "SnacExtractor",
    "SnacExtractorConfig",
    "WhisperExtractor",
    "WhisperExtractorConfig",
    "extract",
    "load_field",
    "prepare",
    "relocate",
]
