"""Everything that can be found: how bad it is, what it means and how to mend it."""

from enum import Enum, unique
from typing import Any, Literal

import numpy as np
import torch

from lhotse_ext.errors import DataError

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")

_EXTRACT = "Extract these samples again into a new folder, or leave them out, as `analyze --write-clean` does."
_ALIGN = "Align these samples again, or remove their alignments."
_TOKENIZE = "Tokenise the text again, or remove the tokens so that it is tokenised on the fly."
_REPLACE = "Listen to these recordings, and replace them or leave them out with --write-clean and --drop."
_TRIM = "Trim these recordings, or a speech model learns to keep silent as long."
_ONE_MODEL = "Extract everything with one model and the same settings."


@unique
class Check(Enum):
    """A kind of finding. Errors would break or corrupt training, so nothing trains on what has one."""

    def __init__(self, severity: Severity, message: str, remedy: str) -> None:
        self.severity, self.message, self.remedy = severity, message, remedy

    @property
    def key(self) -> str:
        """The name that reports and options use."""
        return self.name.lower()

    # Reading
    EMPTY_DATASET = "error", "No samples", "Check the path, and rejected.jsonl if there is one."
    DAMAGED_FILE = "error", "A file cannot be read to its end", "Copy or write the file again."
    MISSING_SHARD = (
        "error",
        "The file that holds the array is missing",
        "If the folder was moved, run `lhotse-ext relocate FOLDER`. Otherwise run the extraction again.",
    )
    DAMAGED_SHARD = "error", "The stored array is damaged", "Delete that file and run the extraction again."
    UNREADABLE_FIELD = "error", "The array cannot be read", "Check the file's permissions, or copy it again."
    STALE_FIELD = (
        "error",
        "The audio was changed after extraction",
        "Augment, mix and extend cuts first and extract afterwards, or compute the field on the fly.",
    )
    NEWER_FORMAT = "error", "The field has a format that this release cannot read", "Upgrade lhotse-ext."
    REJECTED_ROWS = "note", "Left out before this dataset was written", "rejected.jsonl has every reason."

    # Fields
    NO_FIELDS = (
        "error",
        "Nothing has been extracted",
        "Run `lhotse-ext extract` first. To check the recordings before that, pass --audio.",
    )
    MISSING_FIELD = "error", "A required field is missing", _EXTRACT
    SPLIT_LACKS_FIELD = "error", "A field that another split has is missing", "Extract it for every split."
    ANSWERS_WITHOUT_CODES = "error", "The answers have no codes to train on", "Extract them with a codec."
    EMPTY_FIELD = "error", "A required field is empty", _EXTRACT
    MALFORMED_FIELD = "error", "The field has the wrong type or shape", "Mend it, or remove the sample."
    UNTRAINED_WEIGHTS = (
        "error",
        "Made with untrained weights, so it does not represent the audio",
        "Extract again with a published model. For a dry run only, pass --allow-untrained.",
    )

    # Embeddings and other values
    NAN = "error", "NaN values", _EXTRACT
    INFINITY = "error", "Infinite values", "Extract again with dtype float32, or leave these samples out."
    HUGE_VALUES = "error", "Values that overflow in half precision", _EXTRACT
    NEAR_CONSTANT = "warning", "Nearly constant values", "Listen to the audio, and extract it again."
    DIFFERING_WIDTH = "error", "A width that differs from the other samples'", _ONE_MODEL
    WRONG_WIDTH = "error", "A width that is not the model's", _EXTRACT
    UNKNOWN_WIDTH = "warning", "A width that no released Whisper has", "Check that time is the first axis."
    MIXED_DTYPES = "warning", "A dtype that differs from the other samples'", "Cast all to one dtype."
    PADDED_FEATURES = (
        "warning",
        "Exactly 30 s of frames, which is probably Whisper's padding and overstates the duration",
        "Keep only 50 frames for each second of audio.",
    )

    # Codes
    PARTIAL_FRAME = "error", "The last frame is incomplete", "Encode the audio again: tokens were lost."
    OUT_OF_RANGE = "error", "Tokens outside the codebook", "Remove padding and markers, or encode again."
    WRONG_SLOT = (
        "error",
        "Tokens outside their own slot",
        "Encode again. A frame is L0 L1 L2 L2 L1 L2 L2, and an id is code + 128266 + slot x 4096.",
    )
    MIXED_OFFSETS = "error", "Raw codes and offset tokens are mixed", "Write every sample in one form."
    STORED_OFFSETS = "error", "Offset tokens on a cut", "Store raw codes: the datasets add the offsets."
    CONSTANT_CODES = (
        "error",
        "Every code is the same, so they hold nothing of the audio",
        "Check the audio and the codec's weights, and extract again.",
    )
    RAW_CODES = (
        "warning",
        "Raw codes, whose slots cannot be checked",
        "Unless the trainer does so, add 128266 + slot x 4096 to each code.",
    )
    COLLAPSED_CODEBOOK = "warning", "Hardly any codes are in use", "Check the audio and the codec's weights."

    # Text
    MISSING_TEXT = (
        "warning",
        "No transcript, though others have one",
        "Add one. Datasets that need text leave these samples out.",
    )
    TEXT_BEYOND_CUT = (
        "error",
        "The transcript covers audio outside the cut, so some of its words are not heard",
        "Use cuts.trim_to_supervisions() before extraction, or leave these cuts out.",
    )
    BAD_CONVERSATION = "error", "The conversation cannot be trained on", "Mend it, or remove the sample."
    UNDECODED_TEXT = "error", "The text holds bytes that are not UTF-8", "Mend it, or remove the clip."
    SPEAKING_RATE = (
        "warning",
        "Far too much or too little text for the audio's length",
        "Check that the transcript is complete and belongs to this recording.",
    )
    TRANSCRIPT_MISMATCH = (
        "warning",
        "The aligner did not hear the transcript's words",
        "Check that the transcript belongs to this recording, and that the aligner knows its language.",
    )
    MISSING_WORDS = "warning", "Speech that the transcript lacks", "Add it to the transcript, and align again."
    ADDED_WORDS = "warning", "Words in the transcript that are not said", "Take them out, and align again."

    # Recordings
    TOO_LONG = (
        "error",
        "Too long to train on",
        "Cut the recordings into clips with `lhotse-ext segment`, and extract those. "
        "If your model takes such lengths, pass --threshold too_long=SECONDS.",
    )
    UNREADABLE_RECORDING = "error", "The recording cannot be read", "Restore it, or leave it out with --write-clean."
    CHANGED_RECORDING = (
        "error",
        "The recording was replaced after extraction",
        "Run the same extraction again. It computes only what has changed.",
    )
    SILENCE = "warning", "Silence", _REPLACE
    NO_SPEECH = "warning", "No speech can be made out", _REPLACE
    NOISY = "warning", "Speech deep in noise", _REPLACE
    LOW_LEVEL = "warning", "A very low level", "Raise the gain of these recordings before extraction."
    CLIPPING = "warning", "Heavy clipping", _REPLACE
    INTEGER_SCALE = "error", "Values far outside -1 to 1", "Scale these recordings before extraction."
    CANCELLING_CHANNELS = "error", "Channels that cancel each other", "Convert these recordings before extraction."
    LEADING_SILENCE = "warning", "A long silence before the speech", _TRIM
    TRAILING_SILENCE = "warning", "A long silence after the speech", _TRIM
    LEAKED_RECORDING = (
        "error",
        "A recording that is both trained on and held out",
        "Remove the training copy, as `lhotse-ext analyze --write-clean` does, or the held-out results look too good.",
    )
    DUPLICATE_RECORDING = "warning", "A copy of an earlier recording", "Remove copies you did not intend."

    # Alignments
    MISSING_KEYS = "error", "Aligned words lack a key", "Give each `word`, `start_frame` and `end_frame`."
    BAD_WORD_TIMES = "error", "Words that end before they start, or lie before the audio", _ALIGN
    WRONG_FRAME_RATE = (
        "error",
        "Word times written at the wrong rate",
        "Convert them. SNAC has 11.71875 frames a second, of 7 tokens each; cuts hold seconds.",
    )
    STALE_WORDS = "error", "The transcript changed after it was aligned", "Run `lhotse-ext align` again."
    OVERLAPPING_WORDS = "warning", "Words that overlap or are out of order", _ALIGN
    LONG_GAP = "warning", "A long gap between words", "Listen for missing words or a long silence."
    LOW_COVERAGE = "warning", "Words cover little of the audio", "Check the unit of the times. " + _ALIGN

    # Across fields
    TOKENS_AGAINST_TEXT = "warning", "The number of text tokens does not fit the text", _TOKENIZE
    STALE_TOKENS = "error", "The text tokens are stale: the transcript changed after they were stored", _TOKENIZE
    WORD_TOKENS_AGAINST_TEXT = "warning", "The words' tokens do not add up to the text's", _TOKENIZE
    TEXT_IN_AUDIO_RANGE = (
        "error",
        "Text tokens that have the ids of audio tokens",
        "Use the tokenizer that the audio offsets follow, Llama 3's.",
    )
    WORDS_AGAINST_TEXT = "warning", "The aligned words do not fit the transcript", _ALIGN
    WORDS_PAST_END = "error", "The last word ends after the audio", _ALIGN
    FRAMES_AGAINST_DURATION = "error", "The number of frames does not fit the audio's duration", _EXTRACT
    UNMATCHED_ID = "error", "No cut with this id on the other side", "Add it, or use --write-clean."
    DUPLICATE_ID = "error", "An id that occurs earlier too", "Rename these cuts, or use --write-clean."
    DUPLICATE_CONTENT = "warning", "The same array as an earlier sample", "Remove copies you did not intend."
    MIXED_MODELS = "error", "Made with other weights or settings than the rest", _ONE_MODEL


class Fault(DataError):
    """One sample's error, as a rule raises it.

    :param field: empty if the fault is not in one field.
    :param detail: what was found.
    """

    def __init__(self, check: Check, field: str = "", detail: str = "") -> None:
        super().__init__(check, field, detail)
        self.check, self.field, self.detail = check, field, detail

    def __str__(self) -> str:
        found = ": ".join(filter(None, [self.field, self.detail]))
        return f"{self.check.message}{f' ({found})' if found else ''}. {self.check.remedy}"


def as_array(value: Any) -> np.ndarray | None:
    """A tensor, array or list of real numbers as an array, sharing its memory if it can; else None."""
    try:
        if isinstance(value, torch.Tensor):
            # NumPy has no bfloat16 or float8.
            exotic = value.is_floating_point() and value.itemsize < 4 and value.dtype != torch.float16
            value = (value.float() if exotic else value).detach().numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # Sparse, quantised or ragged.
        return None
    return array if array.dtype.kind in "iuf" and array.ndim else None


def malformed(name: str, value: Any, expected: str) -> Fault:
    """The fault of a value that has the wrong type or shape."""
    found = f"{value.dtype} {tuple(value.shape)}" if hasattr(value, "shape") else f"{value!r:.60}"
    return Fault(Check.MALFORMED_FIELD, name, f"must be {expected}, but is {'missing' if value is None else found}")
