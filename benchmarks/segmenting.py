"""How well and how fast ``segment`` divides recordings whose words and their times are known.

    python -m benchmarks.segmenting --digits DIGITS_FOLDER --ljspeech LJSPEECH_FOLDER

The folders are those of the Free Spoken Digit Dataset and of the LJ Speech Dataset. Speeds go by CPU time.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jiwer
import numpy as np
import torch

from benchmarks import known_recordings as known
from benchmarks.alignment import RATE
from benchmarks.tables import SPEED_HEADS, Row, machine, print_table
from lhotse_ext import segment
from lhotse_ext.transcription import Transcriber
from lhotse_ext.transcription.errors import normalise

#: An edge is inside a word if it is more than so many seconds from both its ends.
TOLERANCE = 0.03
USUAL, FLUENT = (0.02, 1.0), (0.02, 0.02)
#: The suffix, the noise in dB under the speech, and the sentences that music precedes.
CONDITIONS = [(".wav", None, (0, 7)), (".mp3", 25, (5,)), (".m4a", 15, (9,))]
# It reads its own peak from /proc, since getrusage would give at least that of the process which started it.
PEAK_MEMORY = """
import sys, lhotse_ext
from benchmarks.bookkeeping import peak_bytes
lhotse_ext.segment(*sys.argv[1:3], model=sys.argv[3], progress=False)
print(peak_bytes())
"""


def recordings(kind, options):
    """A recording of one kind of speech for each condition, with its suffix and a faulty text."""
    random = np.random.default_rng([known.PARTS.index(options.part), len(kind)])
    pauses = FLUENT if "0.02" in kind else USUAL
    for suffix, noise, tunes in CONDITIONS * options.rounds:
        if kind.startswith("Digits"):
            utterances = known.digits(options.digits, options.part, pauses, random)
        else:
            is_real = kind.startswith("LJSpeech")
            clips = known.ljspeech(options.ljspeech, options.part) if is_real else known.synthetic(options.part)
            utterances = known.repeated(clips, 95 if is_real else 58, random)
        recording = known.joined(utterances, pauses, random, () if pauses == FLUENT else tunes)
        if noise:
            recording.samples = known.with_noise(recording, noise, random)
        yield recording, suffix, known.faulty_text(recording, random)


def units(text):
    """The words that are compared. Numbers count digit by digit, since Whisper writes "3 7" also as "37"."""
    return re.findall(r"\d|[a-z]+", re.sub(r"\bone\b", "1", normalise(re.sub(r"(?<=\d)[,.]", " ", text), "en")))


def errors_in(words, text):
    reference = units(" ".join(word.text for word in words))
    found = jiwer.process_words(" ".join(reference), " ".join(units(text)))
    return Counter(errors=found.substitutions + found.deletions + found.insertions, units=len(reference))


def letters(text):
    return re.sub(r"\W", "", text.lower())


def measure(recording, clips):
    """What is right and wrong about some clips, each of which is its start, its end and its text."""
    counts = Counter(words=len(recording.words), music=sum(end - start for start, end in recording.music))
    for start, end, text in clips:
        said = [word for word in recording.words if start <= (word.start + word.end) / 2 < end]
        inside = [w for edge in (start, end) for w in recording.words if w.start + TOLERANCE < edge < w.end - TOLERANCE]
        counts.update(errors_in(said, text), clips=1, kept=len(said), inside=len(inside))
        counts["wrong"] += letters(text) != letters("".join(word.text for word in said))
        counts["music kept"] += sum(max(0, min(end, last) - max(start, first)) for first, last in recording.music)
    return counts


def ours(folder, model, **options):
    """The clips of each recording in a folder."""
    cuts = segment(folder, folder.with_name(f"{folder.name}-out"), model=model, progress=False, **options)
    found = {}
    for cut in cuts:
        found.setdefault(cut.recording_id, []).append((cut.start, cut.end, cut.supervisions[0].text))
    return found


def accuracy_row(kind, options, scratch):
    made = list(recordings(kind, options))
    totals = {"bare": Counter(), "text": Counter(), "true": Counter()}
    for name in ("bare", "text"):
        for number, (recording, suffix, text) in enumerate(made):
            known.write_audio(scratch / kind / name / f"{number}{suffix}", recording.samples)
            if name == "text":
                (scratch / kind / name / f"{number}.txt").write_text(text)
        clips = ours(scratch / kind / name, options.model)
        for number, (recording, _, _) in enumerate(made):
            totals[name].update(measure(recording, clips.get(str(number), [])))
    transcriber = Transcriber(options.model, "en")
    for recording, _, _ in made:
        spans = [(max(0, words[0].start - 0.01), words[-1].end + 0.01) for words in recording.sentences]
        heard = transcriber.transcribe([recording.samples[round(a * RATE) : round(b * RATE)] for a, b in spans])
        for words, transcript in zip(recording.sentences, heard, strict=True):
            totals["true"].update(errors_in(words, transcript.text))
    bare, text, true = totals.values()
    both = bare + text
    return [
        f"{kind}, {bare['words']:,} words",
        f"{both['inside']} of {2 * both['clips']}",
        f"{both['music kept'] / both['music']:.1%}" if both["music"] else "",
        f"{bare['kept'] / bare['words']:.1%}",
        f"{bare['errors'] / bare['units']:.1%} ({true['errors'] / true['units']:.1%})",
        f"{text['kept'] / text['words']:.1%}",
        f"{text['wrong']} of {text['clips']}",
    ]


def accuracy(options, scratch):
    kinds = ["LJSpeech", "Digits", "Synthetic voices", "LJSpeech, pauses of 0.02 s", "Digits, pauses of 0.02 s"]
    heads = ["Speech", "Edges inside a word", "Music kept", "Words kept", "Word errors (on the true clips)"]
    heads += ["Words kept, faulty text", "Clips with wrong text"]
    print_table(heads, (accuracy_row(kind, options, scratch) for kind in kinds))


def plain_script(model):
    """The same detector, its stretches joined up to 20 s, and each given to transformers' Whisper."""
    import silero_vad
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    detector, processor = silero_vad.load_silero_vad(), WhisperProcessor.from_pretrained(model)
    whisper = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32).eval()

    def run(samples):
        spans = []
        for found in silero_vad.get_speech_timestamps(torch.from_numpy(samples), detector, max_speech_duration_s=20):
            if spans and found["end"] - spans[-1][0] <= 20 * RATE and found["start"] - spans[-1][1] < 1.5 * RATE:
                spans[-1][1] = found["end"]
            else:
                spans.append([found["start"], found["end"]])
        for start, end in spans:
            features = processor(samples[start:end], sampling_rate=RATE, return_tensors="pt").input_features
            yield (
                start / RATE,
                end / RATE,
                processor.batch_decode(whisper.generate(features), skip_special_tokens=True)[0],
            )

    return run


def faster_whisper(model, scratch, precision):
    """Its batched pipeline, greedy like ours, with its own copy of the detector."""
    from ctranslate2.converters import TransformersConverter
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    folder = scratch / "converted"
    if not folder.exists():
        TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(str(folder))
    threads = torch.get_num_threads()
    pipeline = BatchedInferencePipeline(WhisperModel(str(folder), "cpu", compute_type=precision, cpu_threads=threads))

    def run(samples):
        return [
            (each.start, each.end, each.text) for each in pipeline.transcribe(samples, beam_size=1, chunk_length=20)[0]
        ]

    return run


def speed(options, scratch):
    """The peers get loaded models and decoded samples. Our time includes loading and reading."""
    random = np.random.default_rng(0)
    utterances = known.repeated(known.ljspeech(options.ljspeech, options.part), 270, random)
    recording = known.joined(utterances, USUAL, random, (0, 20))
    recording.samples = known.with_noise(recording, 25, random)
    for name, samples in (("warm", recording.samples[: 20 * RATE]), ("speed", recording.samples)):
        known.write_audio(scratch / name / "talk.wav", samples)
    ours(scratch / "warm", options.model)
    runs = {
        "lhotse-ext": lambda samples: ours(scratch / "speed", options.model)["talk"],
        "plain script": plain_script(options.model),
        "faster-whisper": faster_whisper(options.model, scratch, "float32"),
        "faster-whisper in int8": faster_whisper(options.model, scratch, "int8"),
    }
    speeds, notes = {}, []
    for name, run in runs.items():
        began = time.process_time()
        clips = list(run(recording.samples))
        speeds[name] = len(recording.samples) / RATE / (time.process_time() - began)
        counts = measure(recording, clips)
        notes.append(f"{name} {counts['errors'] / counts['units']:.1%}, {counts['inside']} of {2 * counts['clips']}")
    note = f"Word errors, and edges inside a word: {'; '.join(notes)}"
    print_table(SPEED_HEADS, [Row(f"Segmenting with {options.model}", speeds.pop("lhotse-ext"), speeds, note).cells()])


def memory(options, scratch):
    """Ten minutes, and the same twelve times over. A tenth of them is speech, to keep the run short."""
    random = np.random.default_rng(0)
    recording = known.joined(known.repeated(known.synthetic(options.part), 55, random), USUAL, random)
    recording.samples = np.pad(recording.samples, (0, 600 * RATE - len(recording.samples)))
    samples = known.with_noise(recording, 25, random)

    def peak(suffix, times):
        folder = scratch / f"memory-{times}{suffix}"
        known.write_audio(folder / f"talk{suffix}", samples, times)
        command = [sys.executable, "-c", PEAK_MEMORY, folder, f"{folder}-out", "openai/whisper-tiny"]
        return f"{int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) / 1e6:,.0f} MB"

    rows = ([suffix[1:].upper(), peak(suffix, 1), peak(suffix, 12)] for suffix, _, _ in CONDITIONS)
    print_table(["Peak memory with whisper-tiny", "10 minutes", "2 hours"], rows)


def main():
    tables = {"accuracy": accuracy, "speed": speed, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--digits", type=Path, required=True)
    parser.add_argument("--ljspeech", type=Path, required=True)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--part", choices=known.PARTS, default="report", help="thresholds were chosen on tuning")
    parser.add_argument("--rounds", type=int, default=1, help="how many recordings of each kind and condition")
    parser.add_argument("--only", choices=tables)
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in [options.only] if options.only else tables:
            tables[name](options, Path(scratch))


if __name__ == "__main__":
    main()
