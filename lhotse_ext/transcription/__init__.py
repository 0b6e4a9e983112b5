"""Speech into text with Whisper, and the error rates of such a text."""

from lhotse_ext.transcription.errors import ErrorCounts, error_rates
from lhotse_ext.transcription.transcriber import DEFAULT_MODEL, Transcriber, Transcript

__all__ = ["DEFAULT_MODEL", "ErrorCounts", "Transcriber", "Transcript", "error_rates"]
