"""What is known of the published models beyond what a field's provenance records.

Fields of every other extractor are judged by their provenance alone.
"""

import json
import re

from lhotse_ext.files import user_path
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import ORPHEUS, SNAC_FRAME_RATE

WHISPER_WIDTHS = {"tiny": 384, "base": 512, "small": 768, "medium": 1024, "large": 1280}

#: What stands in for the provenance where the input keeps none, as in a ``.pt`` list.
WHISPER = Provenance({"extractor": "whisper", "frame_shift": 0.02})
SNAC = Provenance({"extractor": "snac", "frame_shift": 1 / SNAC_FRAME_RATE, "codebook_size": ORPHEUS.codebook_size})

#: By the slots in a frame, the codebook that each slot draws on.
SNAC_LEVELS = {7: (0, 1, 2, 2, 1, 2, 2), 15: (0, 1, 2, 3, 3, 2, 3, 3, 1, 2, 3, 3, 2, 3, 3)}

_ROUNDING_UP = ("whisper", "snac", "s3", "mimi")  # These give one frame for each step that the audio has begun.


def is_whisper(provenance: Provenance) -> bool:
    return provenance.extractor == WHISPER.extractor


def is_snac(provenance: Provenance) -> bool:
    return provenance.extractor == SNAC.extractor


def completed(provenance: Provenance, label: str, width: int) -> Provenance:
    """Fill in what an array that plain Lhotse stored does not record. Its manifest may assume a wrong frame rate.

    :param label: the only hint at what made the array: its name, or the type of Lhotse's ``Features``.
    """
    for known in (WHISPER, SNAC):
        if known.extractor == (provenance.extractor or label):
            assumed = known.to_dict()
            if known is SNAC and width != ORPHEUS.slots:
                del assumed["frame_shift"]  # The two music models differ in it.
            recorded = {key: value for key, value in provenance.entries.items() if value is not None}
            return Provenance(assumed | recorded)
    return provenance


def levels(provenance: Provenance, slots: int) -> tuple[int, ...]:
    """The codebook that each slot draws on. In most codecs every slot has its own."""
    return SNAC_LEVELS[slots] if is_snac(provenance) else tuple(range(slots))


def fits_duration(provenance: Provenance, width: int, frames: int, expected: float) -> bool:
    """Whether rounding and the model's padding explain the number of frames.

    :param expected: the duration divided by the frame shift.
    """
    if provenance.extractor not in _ROUNDING_UP:
        # A window may have to fit whole, and Lhotse's own extractors round their step to whole samples.
        return abs(frames - expected) < 4 + 0.01 * expected
    padding = 4 if is_snac(provenance) and width != ORPHEUS.slots else 1
    return expected - 1 < frames < expected + padding + 0.5  # Truncating a cut rounds again.


def whisper_width(model: str) -> int | None:
    """The width of a released model or of a local folder, without loading or downloading it."""
    if size := re.fullmatch(r"openai/whisper-([a-z]+)(\.en|-v\d(-turbo)?)?", model):
        return WHISPER_WIDTHS.get(size[1])
    try:
        return int(json.loads((user_path(model) / "config.json").read_bytes())["d_model"])
    except (OSError, ValueError, LookupError, TypeError):
        return None  # The report says that the model's width is not known.
