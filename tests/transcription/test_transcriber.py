"""The transcriber against transformers and openai-whisper, and the error rates against jiwer."""

import jiwer
import numpy as np
import pytest
import torch
import whisper
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from whisper.normalizers import BasicTextNormalizer, EnglishTextNormalizer

from lhotse_ext import ConfigError, DataError, error_rates
from lhotse_ext.models.whisper.checkpoint import load_decoder, load_encoder
from lhotse_ext.models.whisper.decoder import Decoded
from lhotse_ext.transcription import Transcriber
from lhotse_ext.transcription.transcriber import in_windows
from tests.support import CUDA, speech

TINY = "openai/whisper-tiny"
CLIPS = [(6, 0), (1.5, 20), (3, 41)]


def clips():
    return [speech(seconds, 16000, start) for seconds, start in CLIPS]


def transformers_texts(name, clips, **options):
    processor, model = WhisperProcessor.from_pretrained(name), WhisperForConditionalGeneration.from_pretrained(name)
    tokens = model.generate(processor(clips, sampling_rate=16000, return_tensors="pt").input_features, **options)
    return [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]


@pytest.fixture(scope="module")
def tiny():
    return Transcriber(TINY, device="cpu")


def test_texts_equal_transformers_in_each_clips_language(tiny):
    first, second, third = clips()
    found = tiny.transcribe([first, second, third], [None, "German", "eng"])
    assert [each.language for each in found] == ["en", "de", "en"]
    assert [each.text for each in found] == transformers_texts(TINY, clips(), language=["en", "de", "en"])
    assert found[0].language_probability > 0.9 > found[1].language_probability


def test_an_english_only_model():
    transcriber = Transcriber(f"{TINY}.en", "en-US", "cpu")
    assert [each.text for each in transcriber.transcribe(clips()[2:])] == transformers_texts(f"{TINY}.en", clips()[2:])
    with pytest.raises(ConfigError, match="does not know the language 'de'"):
        transcriber.transcribe(clips(), ["de"] * 3)


def test_scores_equal_openai_whispers(tiny):
    model = whisper.Whisper(whisper.ModelDimensions(80, 1500, 384, 6, 0, 51865, 448, 384, 6, 0))
    model.encoder, model.decoder = load_encoder(TINY), load_decoder(TINY)
    clip = clips()[2]
    audio = model.embed_audio(whisper.log_mel_spectrogram(whisper.pad_or_trim(clip))[None])[0]
    expected = whisper.decode(model, audio, whisper.DecodingOptions(without_timestamps=True, fp16=False))
    (found,), (languages,) = tiny.transcribe([clip]), tiny.detect_languages([clip])
    assert (found.text, found.compression_ratio, found.finished) == (expected.text, expected.compression_ratio, True)
    assert found.mean_log_probability == pytest.approx(expected.avg_logprob, abs=0.01)
    assert found.no_speech_probability == pytest.approx(expected.no_speech_prob, rel=0.01)
    assert languages == pytest.approx(model.detect_language(audio)[1], abs=1e-4)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_half_precision_gives_the_same_words(tiny, device):
    half = Transcriber(TINY, device=device, precision="bfloat16" if device == "cpu" else "auto")
    (found,), (expected,) = (each.transcribe(clips()[:1]) for each in (half, tiny))
    assert error_rates([expected.text], [found.text], ["en"]).word_errors <= 1


def test_a_fine_tuned_model_keeps_its_language_and_diverged_weights_are_refused(tmp_path):
    model = WhisperForConditionalGeneration.from_pretrained(TINY)
    model.generation_config.language = "french"
    with torch.no_grad():
        model.model.decoder.layer_norm.bias[0] = torch.nan
    model.save_pretrained(tmp_path)
    assert Transcriber(tmp_path, "auto", "cpu").language is None
    transcriber = Transcriber(tmp_path, device="cpu")
    assert transcriber.language == "fr"
    with pytest.raises(ConfigError, match="not finite"):
        transcriber.transcribe(clips()[:1])


@pytest.mark.parametrize(
    ("tokens", "expected"), [([*range(9)] * 7, True), ([*range(40)] * 2, False), ([5] * 20, False)]
)
def test_loops(tokens, expected):
    assert Decoded(np.ones(1), 0, "en", tokens).is_in_a_loop == expected


def test_long_audio_is_refused_whole_and_divided_in_its_pauses(tiny):
    samples = np.random.default_rng(0).normal(size=70 * 16000).astype(np.float32)
    for second in (17, 41):
        samples[second * 16000 :][:4800] *= 0.01
    with pytest.raises(DataError, match="30 s"):
        tiny.transcribe([samples])
    windows = in_windows(samples)
    assert np.cumsum([len(each) for each in windows]) / 16000 == pytest.approx([17.15, 41.15, 70], abs=0.06)
    assert np.array_equal(np.concatenate(windows), samples)


@pytest.mark.parametrize(
    ("language", "normaliser", "references", "hypotheses"),
    [
        (
            "en",
            EnglishTextNormalizer(),
            ["Mr. Li won't pay twenty dollars.", "A b"],
            ["mister Lee will not pay $20", ""],
        ),
        ("de", BasicTextNormalizer(), ["Schön, (leise) nicht wahr?", "Ja."], ["schon nicht wahr", "ja ja"]),
    ],
)
def test_rates_equal_jiwers(language, normaliser, references, hypotheses):
    found = error_rates(references, hypotheses, [language] * 2)
    normalised = [[normaliser(text).strip() for text in texts] for texts in (references, hypotheses)]
    assert (found.wer, found.cer) == (jiwer.wer(*normalised), jiwer.cer(*normalised))
    assert 0 < found.cer < found.wer


@pytest.mark.parametrize(
    ("language", "reference", "hypothesis", "errors", "words"),
    [
        ("zh", "今天 天气 很好。", "今天天汽很好", 1, 6),
        ("ja", "これは iPhone です", "これはiPhoneです。", 0, 6),
        ("hi", "मेरा नाम", "मेरी नाम", 1, 2),
        ("English", "I don\u2019t know", "I do not know.", 0, 4),
        ("en", "[noise]", "Thank you.", 2, 0),
    ],
)
def test_scripts_and_spellings(language, reference, hypothesis, errors, words):
    found = error_rates([reference], [hypothesis], [language])
    assert (found.word_errors, found.words, bool(found.character_errors)) == (errors, words, bool(errors))
