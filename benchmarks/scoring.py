"""``score`` beside a script that batches transformers' Whisper: the word error rates, and the speed.

python -m benchmarks.scoring [--ljspeech FOLDER] [--digits FOLDER] [--model NAME]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jiwer
import soxr
from lhotse import CutSet, Recording, SupervisionSegment
from whisper.normalizers import EnglishTextNormalizer

import lhotse_ext
from benchmarks.race import TUNED_MALLOC, Contender, race
from benchmarks.tables import machine, print_table

MOST_CLIPS = 40
BATCH = 16


def ours(model: str) -> Callable[[CutSet], float]:
    return lambda cuts: lhotse_ext.score(cuts, model, language="en", device="cpu", progress=False).wer


def by_transformers(name: str) -> Callable[[CutSet], float]:
    """Like ``score``, it loads the model in each call and resamples with soxr. Another filter changes unsure words."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()

    def word_error_rate(cuts: CutSet) -> float:
        processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
        clips, heard = [soxr.resample(cut.load_audio()[0], cut.sampling_rate, 16000) for cut in cuts], []
        for first in range(0, len(clips), BATCH):
            inputs = processor(clips[first : first + BATCH], sampling_rate=16000, return_tensors="pt")
            tokens = model.float().generate(inputs.input_features, language="en")
            heard += processor.batch_decode(tokens, skip_special_tokens=True)
        normalise = EnglishTextNormalizer()
        return jiwer.wer([normalise(cut.supervisions[0].text) for cut in cuts], list(map(normalise, heard)))

    return word_error_rate


def prepared(corpus: str | Path, folder: Path) -> CutSet:
    parts = lhotse_ext.prepare(corpus, folder).parts
    return CutSet([cut.with_id(f"{part}{cut.id}") for part, cuts in parts.items() for cut in cuts][:MOST_CLIPS])


def digits(folder: str) -> CutSet:
    paths = sorted(Path(folder).rglob("*.wav"))
    cuts = [Recording.from_file(path).to_cut() for path in paths[:: -(-len(paths) // MOST_CLIPS)]]
    for cut in cuts:
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=cut.recording_id[0])]
    return CutSet(cuts)


def row(name: str, cuts: CutSet, model: str) -> list[str]:
    contenders = {"ours": ours, "theirs": by_transformers}
    contenders = {key: Contender(partial(load, model), TUNED_MALLOC) for key, load in contenders.items()}
    ours_, theirs = race(contenders, [cuts], rounds=1, warm_up=[cuts.subset(first=1)]).values()
    rates = (f"{each.outputs[0]:.2%}" for each in (ours_, theirs))
    return [f"{name}, {len(cuts)} clips", *rates, f"**{theirs.seconds / ours_.seconds:.2f}**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ljspeech")
    parser.add_argument("--digits")
    parser.add_argument("--model", default="openai/whisper-base")
    options = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory() as scratch:
        corpora = {"The demo corpus": prepared(Path(lhotse_ext.__file__).parent / "demo_corpus", Path(scratch, "demo"))}
        if options.ljspeech:
            corpora["LJSpeech"] = prepared(Path(options.ljspeech, "metadata.csv"), Path(scratch, "ljspeech"))
        if options.digits:
            corpora["Digits"] = digits(options.digits)
        heads = ["Corpus", "Word errors: `score`", "transformers", "Ratio of speeds"]
        print_table(heads, (row(name, cuts, options.model) for name, cuts in corpora.items()))


if __name__ == "__main__":
    main()
