"""Recordings of the demo corpus's sentences, whose times are known. Each one's topic stands for its speaker."""

import json
import re
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from tests.support import DEMO_CORPUS

TINY, RATE = "openai/whisper-tiny", 16000
ROWS = {row["id"]: row for row in map(json.loads, (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines())}
SHORT_QUESTIONS = [f"{name}-question" for name, row in ROWS.items() if re.fullmatch(r"[\w ]{,55}\?", row["question"])]


class Sentence(NamedTuple):
    text: str
    speaker: str
    start: float
    end: float


def write_talk(path, *items, channels=1):
    """:param items: clips' names such as ``sky-question``, seconds of silence, and ``music``."""
    pieces, sentences = [], []
    for item in items:
        if item == "music":
            time = np.arange(RATE // 2) / RATE
            pieces += [0.1 * np.sin(2 * np.pi * pitch * time) * np.exp(-2 * time) for pitch in [440, 550, 660] * 2]
        elif isinstance(item, str):
            samples = soxr.resample(*soundfile.read(DEMO_CORPUS / f"audio/{item}.ogg"), RATE)
            loud = np.flatnonzero(abs(samples) > 0.02)
            start, (name, _, side) = sum(map(len, pieces)) / RATE, item.rpartition("-")
            pieces.append(samples[loud[0] : loud[-1]])
            sentences.append(Sentence(ROWS[name][side], name, start, start + len(pieces[-1]) / RATE))
        else:
            pieces.append(np.zeros(round(item * RATE)))
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(np.concatenate(pieces)[:, None], channels), RATE)
    return sentences


def said_in(cut, sentences):
    """The sentences in a cut, whose edges must lie between sentences."""
    for each in sentences:
        assert not any(each.start + 0.03 < edge < each.end - 0.03 for edge in (cut.start, cut.end)), (
            spans([cut]),
            each,
        )
    return [each for each in sentences if cut.start < (each.start + each.end) / 2 < cut.end]


def text_of(cut):
    return cut.supervisions[0].text


def spans(cuts):
    return [(cut.id, cut.start, cut.duration, text_of(cut)) for cut in cuts]
