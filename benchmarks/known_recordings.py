"""Long recordings whose words and their times are known, and faulty texts for them."""

import difflib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import soundfile

from benchmarks.alignment import CTC, NAMES, RATE, trimmed
from benchmarks.inputs import DEMO_CORPUS
from lhotse_ext.alignment.cuts import load_aligner
from lhotse_ext.audio.samples import resample

#: The first chooses thresholds, and the second is reported. They share no clip and no speaker of digits.
PARTS = ("tuning", "report")
FAULTS = ("changed", "alike", "dropped", "added", "skipped sentence", "added sentence")
_PARAGRAPHS = {"tuning": (0, 1, 5, 6), "report": (2, 3, 4, 7)}  # Of every eight clips of LJSpeech.
_FILLER = [f"{first}{second}" for first in ("bar", "col", "den", "mor") for second in ("ton", "ing", "ley", "ham")] * 9


class Word(NamedTuple):
    text: str
    start: float
    end: float


@dataclass
class Utterance:
    samples: np.ndarray
    words: list[Word]


@dataclass
class Recording:
    """:ivar sentences: the words of each true clip."""

    samples: np.ndarray
    sentences: list[list[Word]]
    music: list[tuple[float, float]]

    @property
    def words(self) -> list[Word]:
        return [word for sentence in self.sentences for word in sentence]


@cache
def _aligner():
    return load_aligner(CTC, "cpu")


@cache
def _aligned(path: Path, text: str) -> Utterance:
    """The clip from its first word to its last. Their times are labelled by a CTC model, which ``segment`` lacks."""
    samples = resample(*soundfile.read(path, dtype="float32"), RATE)
    words = _aligner().align(samples, RATE, text, "en")
    start, end = words[0].start, words[-1].end
    shifted = [Word(word.symbol, word.start - start, word.end - start) for word in words]
    return Utterance(samples[round(start * RATE) : round(end * RATE)], shifted)


def ljspeech(folder: Path, part: str) -> list[Utterance]:
    rows = [line.split("|") for line in (folder / "metadata.csv").read_text().splitlines()[:48]]
    chosen = [row for number, row in enumerate(rows) if number % 8 in _PARAGRAPHS[part]]
    return [_aligned(folder / "wavs" / f"{row[0]}.wav", row[-1]) for row in chosen]


def synthetic(part: str) -> list[Utterance]:
    rows = list(map(json.loads, (DEMO_CORPUS / "pairs.jsonl").read_text().splitlines()))[PARTS.index(part) :: 2]
    return [_aligned(DEMO_CORPUS / row[f"{side}_audio"], row[side]) for row in rows for side in ("question", "answer")]


def digits(folder: Path, part: str, pauses: tuple[float, float], random: np.random.Generator) -> list[Utterance]:
    """Sixteen strings of four to eight digits, each by one speaker."""
    paths = sorted(folder.glob("?_*_*.wav"))
    speakers = sorted({path.stem.split("_")[1] for path in paths})[PARTS.index(part) :: 2]
    strings = []
    for speaker in np.repeat(speakers, -(-16 // len(speakers)))[:16]:
        own = [path for path in paths if path.stem.split("_")[1] == speaker]
        chosen = random.choice(own, random.integers(4, 9), replace=False)
        clips = [(trimmed(path), NAMES[int(path.stem[0])]) for path in chosen]
        one_each = [Utterance(samples, [Word(name, 0, len(samples) / RATE)]) for samples, name in clips]
        string = joined(one_each, pauses, random)
        string.samples *= 0.06 / string.samples[string.samples != 0].std()
        words = string.words
        strings.append(Utterance(string.samples, [*words[:-1], words[-1]._replace(text=f"{words[-1].text}.")]))
    return strings


def repeated(utterances: list[Utterance], seconds: float, random: np.random.Generator) -> list[Utterance]:
    """The utterances again and again, each time at another speed."""
    found: list[Utterance] = []
    while sum(len(each.samples) for each in found) < seconds * RATE:
        each, rate = utterances[len(found) % len(utterances)], round(RATE * random.uniform(0.93, 1.07))
        words = [Word(word.text, word.start * rate / RATE, word.end * rate / RATE) for word in each.words]
        found.append(Utterance(resample(each.samples, RATE, rate), words))
    return found


def joined(
    utterances: list[Utterance], pauses: tuple[float, float], random: np.random.Generator, tunes=()
) -> Recording:
    """:param tunes: the numbers of the utterances before which there is music."""
    pieces, sentences, music = [], [], []
    for number, utterance in enumerate(utterances):
        for samples in [tune(random)] * (number in tunes) + [utterance.samples]:
            pieces += [np.zeros(round(random.uniform(*pauses) * RATE))] * bool(pieces)
            start = sum(map(len, pieces)) / RATE
            music += [(start, start + len(samples) / RATE)] * (samples is not utterance.samples)
            pieces.append(samples)
        sentences.append([Word(word.text, start + word.start, start + word.end) for word in utterance.words])
    return Recording(np.concatenate(pieces).astype(np.float32), sentences, music)


def tune(random: np.random.Generator) -> np.ndarray:
    """Eight seconds of synthetic music, as loud as the speech: a melody with vibrato, over chords and a drum."""
    time, bars = np.arange(RATE // 2) / RATE, []
    for _ in range(16):
        root, note = 110 * 2 ** (random.choice([0, 5, 7, 9]) / 12), 330 * 2 ** (random.choice([0, 2, 3, 7, 10]) / 12)
        phase = 2 * np.pi * note * (time + 0.0003 * np.sin(2 * np.pi * 5.5 * time))
        melody = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 8)) * np.minimum(1, 30 * time)
        chord = sum(np.sin(2 * np.pi * root * ratio * time) for ratio in (1, 1.26, 1.5, 2)) * np.exp(-3 * time)
        bars.append(melody + chord / 2 + random.standard_normal(len(time)) * np.exp(-40 * time))
    return 0.07 * np.concatenate(bars) / np.std(bars)


def with_noise(recording: Recording, decibels: float, random: np.random.Generator) -> np.ndarray:
    """The samples with pink noise, so far under the words' level."""
    speech = np.concatenate([recording.samples[round(w.start * RATE) : round(w.end * RATE)] for w in recording.words])
    spectrum = np.fft.rfft(random.standard_normal(len(recording.samples)))
    frequencies = np.fft.rfftfreq(len(recording.samples), 1 / RATE)
    noise = np.fft.irfft(spectrum / np.sqrt(np.maximum(frequencies, 100)), len(recording.samples))
    return (recording.samples + noise * speech.std() / noise.std() * 10 ** (-decibels / 20)).astype(np.float32)


def write_audio(path: Path, samples: np.ndarray, times: int = 1) -> None:
    """Write the samples, so many times over, in the format of the path's suffix."""
    path.parent.mkdir(parents=True, exist_ok=True)
    samples = samples.clip(-1, 1)
    if path.suffix != ".m4a":
        with soundfile.SoundFile(path, "w", RATE, 1) as file:
            for _ in range(times):
                file.write(samples)
        return
    with av.open(path, "w") as file:
        stream = file.add_stream("aac", RATE, layout="mono", bit_rate=48000, options={"aac_coder": "fast"})
        for _ in range(times):
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate = RATE
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def faulty_text(recording: Recording, random: np.random.Generator, every: int = 4) -> str:
    """The recording's text inside a long book, under a heading, and with a fault in one of ``every`` sentences.

    Half of the wrong words are a sentence's first or last.
    """
    sentences = [[word.text for word in sentence] for sentence in recording.sentences]
    vocabulary = sorted({word.strip('.,?"').lower() for sentence in sentences for word in sentence})
    first_fault = random.integers(len(FAULTS))
    for number, words in enumerate(sentences[random.integers(every) :: every]):
        place = random.choice([0, len(words) - 1]) if random.random() < 0.5 else random.integers(len(words))
        others = [each for each in vocabulary if each != words[place].strip('.,?"').lower()]
        match FAULTS[(first_fault + number) % len(FAULTS)]:
            case "changed":
                words[place] = random.choice(others)
            case "alike":
                words[place] = difflib.get_close_matches(words[place].lower(), others, 1, 0)[0]
            case "dropped":
                del words[place]
            case "added":
                words.insert(place + bool(place), random.choice(others))
            case "skipped sentence":
                words.clear()
            case "added sentence":
                words += ["Nobody", "has", "ever", "read", "this", "sentence", "aloud."]
    filler = " ".join(random.choice(np.array([*vocabulary, *_FILLER]), 20_000))
    return f"{filler}\n\nCHAPTER XII\n\n" + "\n".join(map(" ".join, sentences)) + f"\n\n{filler}\n"
