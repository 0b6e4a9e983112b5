"""What the datasets require of a cut. Each check raises :class:`DataError` with the cause and the remedy.

All but :func:`load_embeddings` go by the manifest alone, so that a cut can be named before training starts.
"""

import re

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.errors import DataError
from lhotse_ext.store.fields import load_field
from lhotse_ext.text.transcripts import overhangs

# How Python holds the bytes of a name that is not UTF-8. No tokenizer takes them.
_UNDECODED = re.compile("[\ud800-\udfff]")


def transcript(cut: Cut) -> str:
    """The texts of the cut's supervisions, in the order spoken and joined by spaces.

    :raises DataError: there is no text, or the cut holds only a part of a supervision's audio.
    """
    spoken = sorted((each for each in cut.supervisions if (each.text or "").strip()), key=lambda s: s.start)
    for each in spoken:
        if overhangs(each, cut):
            raise DataError(
                f"The transcript covers {each.start:g} to {each.end:g} s of a cut that lasts {cut.duration:g} s, "
                "so some of its words are not heard. Use cuts.trim_to_supervisions(), or remove the cut."
            )
    return check_text(" ".join(each.text.strip() for each in spoken))


def check_text(text: object) -> str:
    """Give ``text`` back, unless it is missing, blank or not Unicode."""
    if not isinstance(text, str) or not text.strip():
        raise DataError("The transcript is empty. Add one, or remove the clip.")
    if _UNDECODED.search(text):
        raise DataError(f"The text {text!r:.60} holds bytes that are not UTF-8. Mend it, or remove the clip.")
    return text


def load_embeddings(cut: Cut, field: str) -> np.ndarray:
    """A field of floats, unless one of them would make the loss of the whole batch NaN."""
    embeddings = load_field(cut, field)
    if not np.isfinite(embeddings).all():
        raise DataError(f"Field {field!r} holds NaN or infinite values. Check the cut's audio, or remove the cut.")
    return embeddings


def check_audio(cut: Cut) -> None:
    """Refuse a cut that has no recording."""
    if not cut.has_recording:
        raise DataError("The cut has no recording. Attach its audio, or remove it.")


def check_duration(seconds: float, limit: float | None) -> None:
    """Refuse a clip that is longer than ``limit`` seconds."""
    if limit is not None and seconds > limit + 1e-6:
        raise DataError(f"The clip lasts {seconds:g} s, and the limit is {limit:g} s. Split it, or remove it.")


def check_length(count: int, limit: int | None, what: str) -> None:
    """Refuse more than ``limit`` tokens.

    :param what: what holds them, such as ``"label"``.
    """
    if limit is not None and count > limit:
        raise DataError(f"The {what} has {count} tokens, and the limit is {limit}. Split the clip, or remove it.")
