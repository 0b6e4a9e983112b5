"""How far ``window="fit"`` drifts, and what Whisper's decoder makes of it: ``python -m benchmarks.whisper_fit``."""

import argparse
import tempfile
from pathlib import Path

import jiwer
import numpy as np
import torch
import whisper
from transformers import WhisperForConditionalGeneration, WhisperTokenizer
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import logging
from whisper.normalizers import EnglishTextNormalizer

from benchmarks.inputs import DEMO_CORPUS
from benchmarks.tables import print_table
from benchmarks.whisper_encoder import RATE, SIZES, ours
from lhotse_ext import prepare
from lhotse_ext.audio.reading import read_cut

HEADS = [
    "Model",
    "Cosine to `full`: mean, 1st percentile",
    "Word errors: whole window",
    "with `fit`'s frames in it",
    "`full`'s frames alone",
    "`fit`'s frames alone",
]
MOST_TOKENS = 64


def row(size: str, clips: list[np.ndarray], texts: list[str]) -> list[str]:
    name, normalise = f"openai/whisper-{size}", EnglishTextNormalizer()
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    tokenizer, fit = WhisperTokenizer.from_pretrained(name), ours(name, "fit")

    def decode(states: torch.Tensor) -> str:
        outputs = BaseModelOutput(states[None])
        ids = model.generate(encoder_outputs=outputs, language="en", task="transcribe", max_new_tokens=MOST_TOKENS)
        return normalise(tokenizer.decode(ids[0], skip_special_tokens=True))

    cosines, decoded = [], []
    for clip in clips:
        whole = model.model.encoder(whisper.log_mel_spectrogram(whisper.pad_or_trim(clip))[None]).last_hidden_state[0]
        fitted = torch.from_numpy(fit(clip))
        own, padding = whole[: len(fitted)], whole[len(fitted) :]
        cosines.append(torch.cosine_similarity(fitted, own))
        decoded.append([decode(states) for states in (whole, torch.cat([fitted, padding]), own, fitted)])
    cosine = torch.cat(cosines)
    errors = [jiwer.wer(list(map(normalise, texts)), list(column)) for column in zip(*decoded, strict=True)]
    return [size, f"{cosine.mean():.3f}, {cosine.quantile(0.01):.2f}", *(f"{share:.1%}" for share in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, default=DEMO_CORPUS, help="English clips of up to 10 s, with texts")
    parser.add_argument("--sizes", nargs="+", default=SIZES)
    options = parser.parse_args()

    logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        cuts = [cut for part in prepare(options.corpus, scratch).parts.values() for cut in part]
    clips, texts = [read_cut(cut, [RATE])[RATE] for cut in cuts], [cut.supervisions[0].text for cut in cuts]
    print(f"{len(clips)} clips, {len(' '.join(texts).split())} words")
    with torch.no_grad():
        print_table(HEADS, (row(size, clips, texts) for size in options.sizes))


if __name__ == "__main__":
    main()
