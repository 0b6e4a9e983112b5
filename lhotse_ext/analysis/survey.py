"""The one pass over a part, which shows each clip to every section."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from lhotse.cut import Cut

from lhotse_ext.analysis.catalogue import Check
from lhotse_ext.analysis.clips import Clip, Part, UnreadablePart
from lhotse_ext.analysis.known_models import SNAC, WHISPER
from lhotse_ext.analysis.ledger import Ledger
from lhotse_ext.analysis.sections.agreement import Agreement
from lhotse_ext.analysis.sections.alignments import Alignments, has_possible_times
from lhotse_ext.analysis.sections.codes import Codes
from lhotse_ext.analysis.sections.models import Models
from lhotse_ext.analysis.sections.presence import Presence
from lhotse_ext.analysis.sections.transcripts import Transcripts
from lhotse_ext.analysis.sections.values import Values
from lhotse_ext.analysis.tallies import Distribution
from lhotse_ext.store.provenance import Provenance

_EXAMPLES = 3
_FIRST_VALUES = 7


@dataclass
class Sound:
    """What an example can be played from: its recording, and by field its codes ``(frames, slots)``."""

    cut: Cut | None
    codes: dict[str, tuple[Provenance, np.ndarray]]


@dataclass
class Survey:
    """
    :param summary: the part's entry in the report.
    :param sounds: one for each of the summary's examples.
    """

    summary: dict[str, Any] = field(default_factory=dict)
    fallbacks: list[str] = field(default_factory=list)
    sounds: list[Sound] = field(default_factory=list)


def survey(part: Part, ledger: Ledger, models: Models, quick: bool) -> Survey:
    """:param quick: skip the alignment and cross-field sections."""
    result, durations = Survey(), Distribution(2)
    examples: list[dict[str, Any]] = []
    presence = Presence(part, ledger)
    sections: dict[str, Any] = {"fields": presence, "text": Transcripts()}
    if not quick:
        sections |= {"alignments": Alignments(part.words_name, ledger), "across": Agreement(part, ledger)}
    arrays: dict[tuple[str, str], Codes | Values] = {}

    try:
        for clip in part.clips():
            place = ledger.enter(part.name, clip.id)
            for check, name, detail in clip.faults:
                ledger.flag(check, place, name, detail)
            for section in sections.values():
                section.add(place, clip)
            models.add(place, clip)
            for name, each in clip.fields.items():
                key = ("codes" if each.provenance.is_codes else "values", name)
                if key not in arrays:
                    arrays[key] = Codes(name, ledger) if each.provenance.is_codes else Values(name, ledger)
                arrays[key].add(place, clip, each)
            if clip.seconds is not None:
                durations.add(clip.seconds)
            ledger.enter_files(clip.files)
            if len(examples) < _EXAMPLES:
                examples.append(_example(clip))
                result.sounds.append(_sound(clip))
    except UnreadablePart as error:
        ledger.flag_part(Check.DAMAGED_FILE, part.name, detail=str(error))
    if not presence.rows:
        ledger.flag_part(Check.EMPTY_DATASET, part.name)

    result.summary = {"samples": len(presence.rows), "seconds": durations.summary()}
    result.summary |= {"codes": {}, "values": {}, "alignments": None, "across": None}
    result.summary |= {name: section.summary() for name, section in sections.items()}
    for (kind, name), section in arrays.items():
        result.summary[kind][name] = section.summary()
    result.summary |= _by_extractor(result.summary)
    result.summary["examples"] = examples
    result.fallbacks = list(presence.fallbacks())
    return result


def _by_extractor(summary: dict[str, Any]) -> dict[str, Any]:
    """The same fields again, under the keys that the first release's report had."""
    keys = {WHISPER.extractor: "whisper", SNAC.extractor: "snac"}
    grouped: dict[str, Any] = {"whisper": {}, "snac": {}, "other": {}}
    for name, found in (summary["codes"] | summary["values"]).items():
        key = keys.get(found["extractor"], "other")
        grouped[key][name] = {"nan": 0, "infinity": 0, "near_constant": 0} | found if key == "other" else found
    return grouped


def _example(clip: Clip) -> dict[str, Any]:
    return {
        "id": clip.id,
        "seconds": clip.seconds,
        "text": clip.text,
        "text_tokens": None if clip.text_tokens is None else len(clip.text_tokens),
        "fields": {
            name: {
                "dtype": each.dtype,
                "shape": [each.frames, each.width] if each.provenance.is_codes else list(each.values.shape),
                # JSON has no NaN.
                "first": [x if math.isfinite(x) else None for x in each.values.flat[:_FIRST_VALUES].tolist()],
            }
            for name, each in clip.fields.items()
        },
        "words": [
            {"word": word.text, "start": word.start, "end": word.end} for word in filter(has_possible_times, clip.words)
        ],
    }


def _sound(clip: Clip) -> Sound:
    codes = {
        name: (each.provenance, each.values[: each.frames * each.width].reshape(-1, each.width).copy())
        for name, each in clip.fields.items()
        if each.provenance.is_codes
    }
    return Sound(clip.cut if clip.cut is not None and clip.cut.has_recording else None, codes)
