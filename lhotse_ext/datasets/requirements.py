"""What can be told about a cut from its manifest, so that it is named before training starts.

Each check raises :class:`DataError` with the cause and the remedy. None reads audio or arrays.
"""

from lhotse.cut import Cut

from lhotse_ext.errors import DataError
from lhotse_ext.text.transcripts import overhangs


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
    """``text``, unless it is missing or blank."""
    if not isinstance(text, str) or not text.strip():
        raise DataError("The transcript is empty. Add one, or remove the clip.")
    return text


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
