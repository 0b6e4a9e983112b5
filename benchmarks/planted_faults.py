"""``analyze --audio``: how many faults that are planted in speech it names, and how many sound clips it flags.

python -m benchmarks.planted_faults [--ljspeech FOLDER] [--digits FOLDER] [--half tuning] [--only sentences]

The thresholds were chosen on the even-numbered clips of each corpus. The odd-numbered ones are reported.
"""

import argparse
import io
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import soundfile
import soxr
import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.cut import Cut

import lhotse_ext
from benchmarks.tables import print_table
from lhotse_ext import align, analyze, prepare
from lhotse_ext.alignment.cuts import DEFAULT_MODEL
from lhotse_ext.models.ctc import CtcModel

DEMO_CORPUS = Path(lhotse_ext.__file__).parent / "demo_corpus" / "pairs.jsonl"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
RANDOM = np.random.default_rng(0)


class Speech(NamedTuple):
    samples: np.ndarray
    rate: int
    text: str

    def with_samples(self, samples: np.ndarray) -> "Speech":
        return self._replace(samples=samples)


def noise(length: int, slope: float = 0) -> np.ndarray:
    """Noise of unit power, whose spectrum falls with this power of the frequency: 0 is white, and 1 is pink."""
    spectrum = np.fft.rfft(RANDOM.standard_normal(length))
    samples = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** (slope / 2), length)
    return samples / samples.std()


def encoded(clip: Speech, container: str) -> Speech:
    file = io.BytesIO()
    soundfile.write(file, clip.samples, clip.rate, format=container)
    file.seek(0)
    return clip.with_samples(soundfile.read(file)[0])


def resampled(clip: Speech, rate: int) -> Speech:
    return Speech(soxr.resample(clip.samples, clip.rate, rate), rate, clip.text)


def trimmed(clip: Speech) -> Speech:
    """Without its first and last 5%."""
    margin = len(clip.samples) // 20
    return clip.with_samples(clip.samples[margin:-margin])


def clipped(clip: Speech, gain: float, ceiling: float) -> Speech:
    return clip.with_samples((clip.samples * gain / np.abs(clip.samples).max()).clip(-1, 1) * ceiling)


def changed(change: Callable[[np.ndarray, int], np.ndarray]) -> Callable[[Speech], Speech]:
    return lambda clip: clip.with_samples(change(clip.samples, clip.rate))


def seconds_of(samples: np.ndarray, rate: int) -> np.ndarray:
    return np.arange(len(samples)) / rate


# What is planted, the checks that name it, and its variants.
FAULTS: list[tuple[str, set[str], list[Callable[[Speech], Speech]]]] = [
    (
        "Silence: zeros, or dither",
        {"silence"},
        [changed(lambda x, r: 0 * x), changed(lambda x, r: 3e-5 * noise(len(x)))],
    ),
    (
        "Speech 40 or 60 dB down",
        {"low_level", "silence"},
        [changed(lambda x, r: x / 100), changed(lambda x, r: x / 1000)],
    ),
    (
        "No speech: white, pink or pulsing noise, or a tone",
        {"no_speech", "noisy"},
        [
            changed(lambda x, r: 0.1 * noise(len(x))),
            changed(lambda x, r: 0.1 * noise(len(x), 1)),
            changed(lambda x, r: 0.1 * noise(len(x)) * np.sin(12 * seconds_of(x, r))),
            changed(lambda x, r: 0.3 * np.sin(2 * np.pi * 440 * seconds_of(x, r))),
        ],
    ),
    (
        "White noise 5 or 0 dB under the speech, or pink at 0 dB",
        {"noisy", "no_speech"},
        [
            changed(lambda x, r: x + 0.56 * x.std() * noise(len(x))),
            changed(lambda x, r: x + x.std() * noise(len(x))),
            changed(lambda x, r: x + x.std() * noise(len(x), 1)),
        ],
    ),
    (
        "Clipped by 12 or 26 dB; by 18 dB, then turned down and made MP3",
        {"clipping"},
        [lambda c: clipped(c, 4, 1), lambda c: clipped(c, 20, 1), lambda c: encoded(clipped(c, 8, 0.5), "MP3")],
    ),
    ("Floats at integer scale", {"integer_scale"}, [changed(lambda x, r: x * 32768)]),
    (
        "Channels that cancel wholly or mostly",
        {"cancelling_channels"},
        [changed(lambda x, r: np.stack([x, -x], 1)), changed(lambda x, r: np.stack([x, -0.8 * x], 1))],
    ),
    (
        "3 s of zeros before, or of room noise after",
        {"leading_silence", "trailing_silence"},
        [changed(lambda x, r: np.pad(x, (3 * r, 0))), changed(lambda x, r: np.append(x, 1e-3 * noise(3 * r)))],
    ),
    (
        "A dev copy: at another gain, as MP3, as Ogg, or at 16 kHz",
        {"leaked_recording"},
        [
            changed(lambda x, r: 0.3 * x),
            lambda c: encoded(c, "MP3"),
            lambda c: encoded(c, "OGG"),
            lambda c: resampled(c, 16000),
        ],
    ),
    (
        "A dev copy with 5% cut off each end: alone, or with all the above",
        {"leaked_recording"},
        [trimmed, lambda c: encoded(resampled(trimmed(c.with_samples(0.5 * c.samples)), 16000), "MP3")],
    ),
]


def load_corpora(ljspeech: Path | None, digits: Path | None) -> dict[str, list[Speech]]:
    def speech_of(cuts: Sequence[Cut]) -> list[Speech]:
        return [Speech(cut.load_audio()[0], cut.sampling_rate, cut.supervisions[0].text) for cut in cuts]

    corpora = {}
    with tempfile.TemporaryDirectory() as scratch:
        if ljspeech:
            cuts = prepare(ljspeech / "metadata.csv", Path(scratch, "ljspeech")).parts[""]
            corpora["LJSpeech"] = speech_of(list(cuts.subset(first=200)))
        if digits:
            paths = sorted(digits.glob("*.wav"))[:200]
            corpora["Digits"] = [Speech(*soundfile.read(path), DIGITS[int(path.name[0])]) for path in paths]
        parts = prepare(DEMO_CORPUS, Path(scratch, "demo")).parts
        corpora["Demo"] = speech_of(
            [cut for side in ("source", "target") for cut in sorted(parts[side], key=lambda c: c.id)]
        )
    return corpora


def write_cuts(clips: Sequence[Speech], folder: Path, name: str, suffix: str = "wav") -> CutSet:
    cuts = []
    for index, clip in enumerate(clips):
        path = folder / f"{name}-{index}.{suffix}"
        soundfile.write(path, clip.samples, clip.rate, "FLOAT" if suffix == "wav" else None)
        cut = Recording.from_file(path).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, cut.channel, text=clip.text)]
        cuts.append(cut)
    return CutSet.from_cuts(cuts)


def findings_of(train: Sequence[Cut], dev: Sequence[Cut], folder: Path, audio: bool = True) -> list[set[str]]:
    """The checks that each clip of ``dev`` is named by."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for part, cuts in {"train": train, "dev": dev}.items():
            CutSet.from_cuts(cuts).to_file(Path(scratch, f"cuts_{part}.jsonl.gz"))
        analyze(scratch, audio=audio, write_table=Path(scratch, "table.jsonl"), progress=False)
        rows = map(json.loads, Path(scratch, "table.jsonl").read_text().splitlines())
        return [set(row["findings"]) - {"no_fields"} for row in rows if row["part"] == "dev"]


def outcomes(clips: list[Speech], others: list[Speech], folder: Path) -> Iterator[tuple[str, list[bool]]]:
    """Each kind of fault with whether each case was named, and then the sound clips with whether each was flagged."""
    sound, rest = write_cuts(clips, folder, "sound"), write_cuts(others, folder, "other")
    for title, checks, variants in FAULTS:
        for plant in variants:
            faulty = write_cuts(list(map(plant, clips)), folder, "faulty")
            yield title, [bool(checks & found) for found in findings_of([*sound, *rest], faulty, folder)]

    for clip in clips:  # One at a time, since many would move the median.
        wordy = clip._replace(text=" ".join([clip.text] * 4))
        slow = clip.with_samples(np.tile(clip.samples, 6))
        found = findings_of([*sound, *rest], write_cuts([wordy, slow], folder, "faulty"), folder, audio=False)
        yield "Four times the text, or six times the audio", ["speaking_rate" in each for each in found]

    swapped = [clip._replace(text=clips[index - 3].text) for index, clip in enumerate(clips)]
    report = align([*sound, *write_cuts(swapped, folder, "faulty")], folder / "aligned.jsonl", progress=False)
    aligned = list(report.cuts)
    found = findings_of([*aligned[: len(clips)], *rest], aligned[len(clips) :], folder, audio=False)
    yield (
        "Another clip's transcript, after `align`",
        [bool({"transcript_mismatch", "speaking_rate"} & f) for f in found],
    )

    yield "Sound", [bool(found) for found in findings_of(rest, sound, folder)]
    yield "Sound, as MP3", [bool(found) for found in findings_of(rest, write_cuts(clips, folder, "mp3", "mp3"), folder)]
    yield "Sound, after `align`", [bool(found) for found in findings_of(rest, aligned[: len(clips)], folder)]


def passages(clips: list[Speech], name: str) -> list[tuple[Speech, list[str]]]:
    """Recordings of two sentences, with those sentences, and then a third that is not said. Six digits make one."""
    if name == "Digits":
        clips = [clips[index] for index in RANDOM.permutation(len(clips))]
        clips = [joined(clips[start : start + 6], 0.1) for start in range(0, min(len(clips) - 5, 48), 6)]
    clips = clips[:8]
    threes = [[clips[index - step] for step in (2, 1, 0)] for index in range(len(clips))]
    return [(joined(three[:2], 0.3), [clip.text for clip in three]) for three in threes]


def joined(clips: Sequence[Speech], pause: float) -> Speech:
    samples = np.concatenate([np.pad(clip.samples, (0, round(pause * clip.rate))) for clip in clips])
    return Speech(samples, clips[0].rate, " ".join(clip.text for clip in clips))


def sentence_cases(clips: list[Speech], name: str) -> Iterator[tuple[str, Speech]]:
    """Each passage as it is and in noise, with its own text and with faulty ones."""
    for passage, (first, second, other) in passages(clips, name):
        words, middle = passage.text.split(), RANDOM.integers(1, len(passage.text.split()) - 4)
        texts = {
            "Sound passages": [passage.text],
            "A sentence is missing": [first, second],
            "Four words are missing": [" ".join(words[:middle] + words[middle + 4 :])],
            "A sentence is added": [f"{other} {passage.text}", f"{first} {other} {second}", f"{passage.text} {other}"],
            "Four words are added": [" ".join(words[:middle] + other.split()[:4] + words[middle:])],
        }
        hiss = 0.18 * passage.samples.std() * noise(len(passage.samples), 1)  # 15 dB under the speech.
        for samples in (passage.samples, passage.samples + hiss):
            for title, variants in texts.items():
                yield from ((title, Speech(samples, passage.rate, text)) for text in variants)


def sentence_outcomes(clips: list[Speech], name: str, model: str, folder: Path) -> Iterator[tuple[str, list[bool]]]:
    """Whether each of :func:`sentence_cases` was named after ``align``, with and without the checks for sentences."""
    titles, cases = zip(*sentence_cases(clips, name), strict=True)
    heard, listen = {}, CtcModel.log_probabilities

    def listen_once(ctc: CtcModel, samples: np.ndarray) -> torch.Tensor:
        """Eight texts share each recording."""
        if (key := samples.tobytes()) not in heard:
            heard[key] = listen(ctc, samples)
        return heard[key]

    with patch.object(CtcModel, "log_probabilities", listen_once):
        report = align(write_cuts(cases, folder, "passage"), folder / "passages.jsonl", model, progress=False)
    for title, found in zip(titles, findings_of([], list(report.cuts), folder, audio=False), strict=True):
        right = {f"{word}_words" for word in ("missing", "added") if word in title or title.startswith("Sound")}
        yield title, [bool(found & right)]
        if title.startswith("A sentence"):
            yield f"{title}: by the mean score or the rate", [bool(found & {"transcript_mismatch", "speaking_rate"})]


def share(results: list[bool]) -> str:
    return f"{sum(results)} of {len(results)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ljspeech", type=Path, help="a folder of the LJ Speech Dataset; 200 clips are used")
    parser.add_argument("--digits", type=Path, help="a folder of the Free Spoken Digit Dataset; 200 clips are used")
    parser.add_argument("--half", choices=["tuning", "reported"], default="reported")
    parser.add_argument("--only", choices=["clips", "sentences"], help="plant faults in one of the two ways")
    parser.add_argument("--aligner", default=DEFAULT_MODEL, help="the model that finds missing and added sentences")
    options = parser.parse_args()
    corpora = load_corpora(options.ljspeech, options.digits)
    first = int(options.half == "reported")
    ways = {
        "clips": lambda name, clips, folder: outcomes(clips[first::2], clips[1 - first :: 2], folder),
        "sentences": lambda name, clips, folder: sentence_outcomes(clips[first::2], name, options.aligner, folder),
    }
    for way in [options.only] if options.only else ways:
        results: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
        for name, clips in corpora.items():
            with tempfile.TemporaryDirectory() as scratch:
                for title, cases in ways[way](name, clips, Path(scratch)):
                    results[title][name] += cases
        print_results(results, list(corpora))


def print_results(results: dict[str, dict[str, list[bool]]], corpora: list[str]) -> None:
    for head, is_sound in (("Planted fault: cases named", False), ("Sound clips: flagged", True)):
        chosen = {title: cases for title, cases in results.items() if title.startswith("Sound") == is_sound}
        rows = [[title, *(share(cases[name]) for name in corpora)] for title, cases in chosen.items()]
        totals = [
            [case for title in chosen if "by the mean" not in title for case in chosen[title][name]] for name in corpora
        ]
        print_table([head, *corpora], [*rows, ["All", *(f"**{np.mean(total):.1%}**" for total in totals)]])


if __name__ == "__main__":
    main()
