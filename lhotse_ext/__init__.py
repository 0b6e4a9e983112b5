"""Whisper embeddings and codec codes on Lhotse CutSets.

The names in ``__all__`` are the public interface. Importing the package registers the extractors with Lhotse;
no model library is loaded until an extractor is first used.
"""

from lhotse_ext.alignment import align
from lhotse_ext.analysis import Finding, Report, analyze
from lhotse_ext.analysis.scoring import Score, score
from lhotse_ext.audio.commands import allow_commands
from lhotse_ext.corpora import Corpus, CorpusOptions, prepare
from lhotse_ext.datasets.asr import LfrAsrDataset, low_frame_rate, supervision_segments
from lhotse_ext.datasets.chat import SpeechChatDataset
from lhotse_ext.datasets.codec_frames import CodecFramesDataset
from lhotse_ext.datasets.input_strategy import StoredField
from lhotse_ext.datasets.orpheus import OrpheusDataset
from lhotse_ext.datasets.speech_to_speech import SpeechToSpeechDataset
from lhotse_ext.datasets.token_dataset import prepare_for_packing
from lhotse_ext.datasets.voice_cloning import VoiceCloningDataset
from lhotse_ext.datasets.whisper import WhisperFinetuningDataset
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.chatterbox import export_chatterbox
from lhotse_ext.exchange.decoding import write_wav
from lhotse_ext.exchange.generated import Speech, write_speech
from lhotse_ext.exchange.orpheus import export_orpheus
from lhotse_ext.exchange.speech_to_speech import export_speech_to_speech, import_speech_to_speech
from lhotse_ext.extraction.api import extract
from lhotse_ext.extractors import (
    MimiExtractor,
    MimiExtractorConfig,
    ModelConfig,
    ModelExtractor,
    OutputSpec,
    S3Extractor,
    S3ExtractorConfig,
    SnacExtractor,
    SnacExtractorConfig,
    SpeakerExtractor,
    SpeakerExtractorConfig,
    WhisperExtractor,
    WhisperExtractorConfig,
)
from lhotse_ext.extractors.registry import decoder_for, publishable
from lhotse_ext.faults.leaks import HeldOut
from lhotse_ext.reshaping.merging import merge
from lhotse_ext.reshaping.splitting import Split, split
from lhotse_ext.segmentation import segment
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.mixtures import read_mixture
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.store.relocation import relocate
from lhotse_ext.text.tokens import SpeechLogitsProcessor, TokenLayout
from lhotse_ext.text.vocabulary import CharacterVocabulary
from lhotse_ext.transcription import error_rates

__all__ = [
    "CharacterVocabulary",
    "CodecFramesDataset",
    "ConfigError",
    "Corpus",
    "CorpusOptions",
    "DataError",
    "Finding",
    "HeldOut",
    "LfrAsrDataset",
    "MimiExtractor",
    "MimiExtractorConfig",
    "ModelConfig",
    "ModelExtractor",
    "OrpheusDataset",
    "OutputSpec",
    "Provenance",
    "Report",
    "S3Extractor",
    "S3ExtractorConfig",
    "Score",
    "SnacExtractor",
    "SnacExtractorConfig",
    "SpeakerExtractor",
    "SpeakerExtractorConfig",
    "Speech",
    "SpeechChatDataset",
    "SpeechLogitsProcessor",
    "SpeechToSpeechDataset",
    "Split",
    "StoredField",
    "TokenLayout",
    "VoiceCloningDataset",
    "WhisperExtractor",
    "WhisperExtractorConfig",
    "WhisperFinetuningDataset",
    "align",
    "allow_commands",
    "analyze",
    "decoder_for",
    "error_rates",
    "export_chatterbox",
    "export_orpheus",
    "export_speech_to_speech",
    "extract",
    "import_speech_to_speech",
    "load_field",
    "low_frame_rate",
    "merge",
    "prepare",
    "prepare_for_packing",
    "publishable",
    "read_mixture",
    "relocate",
    "score",
    "segment",
    "split",
    "supervision_segments",
    "write_speech",
    "write_wav",
]
