"""Speech, small models and comparisons that many tests share."""

from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from lhotse import CutSet, Recording, SupervisionSegment

import lhotse_ext

DEMO_CORPUS = Path(lhotse_ext.__file__).parent / "demo_corpus"
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def files_of_at_most(size):
    """Writing beyond ``size`` bytes fails, as on a full disk."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@cache
def _all_speech(rate):
    files = [soundfile.read(path, dtype="float32") for path in sorted(DEMO_CORPUS.glob("audio/*"))]
    return soxr.resample(np.concatenate([samples for samples, _ in files]), files[0][1], rate)


def speech(seconds, rate, start=0.0):
    """A stretch of the demo corpus's two minutes of speech."""
    first = round(start * rate)
    samples = _all_speech(rate)[first : first + round(seconds * rate)].copy()
    assert len(samples) == round(seconds * rate)
    return samples


def write_cut(path, samples, rate, cut_id=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples.T, rate, **options)
    cut = Recording.from_file(path, cut_id or path.stem).to_cut()
    cut.supervisions = [SupervisionSegment(cut.id, cut.id, 0, cut.duration, cut.channel, text=f"Text of {cut.id}")]
    return cut


def write_cuts(folder, durations, rate=22050):
    return CutSet.from_cuts(
        write_cut(folder / f"clip{i}.wav", speech(duration, rate, start=2 * i + 0.3), rate)
        for i, duration in enumerate(durations)
    )


def write_whisper(folder, mels=80, seed=0, **options):
    """A small random Whisper, saved by transformers, which is also returned."""
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads")}
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = WhisperConfig(
        vocab_size=8,
        num_mel_bins=mels,
        d_model=32,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        init_std=0.15,
        **sizes,
        **tokens,
    )
    torch.manual_seed(seed)
    model = WhisperForConditionalGeneration(config).eval()
    model.save_pretrained(folder, **options)
    return model


def contents(cuts):
    """Everything that two runs must agree on: order, texts, provenance and arrays, as plain Lhotse reads them."""
    return [
        (
            cut.id,
            [supervision.text for supervision in cut.supervisions],
            {
                name: value if isinstance(value, dict) else cut.load_custom(name).tobytes()
                for name, value in cut.custom.items()
            },
        )
        for cut in cuts
    ]
