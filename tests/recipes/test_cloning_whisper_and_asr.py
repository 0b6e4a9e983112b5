"""Each recipe as its README runs it, at a tiny size."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from lhotse_ext.training import write_parts
from lhotse_ext.transcription import Transcriber, error_rates
from tests.spoken import with_field
from tests.support import speech, write_cut, write_cuts
from tests.training.aishell import write_aishell

SMALL = {"width": 32, "layers": 1, "learning_rate": 0.02, "warmup_steps": 2}


@pytest.fixture
def ljspeech(tmp_path):
    folder = tmp_path / "download/LJSpeech-1.1"
    cuts = write_cuts(folder / "wavs", [0.6, 0.9, 0.7])
    (folder / "metadata.csv").write_text(
        "".join(f"{cut.id}|This is No. {i}.|This is number {i}.\n" for i, cut in enumerate(cuts))
    )
    return folder


@pytest.mark.parametrize("codec", ["s3", "snac"])
def test_voice_cloning(run_script, training_log, check_training, ljspeech, snac_checkpoint, codec):
    shared = {"untrained": "true", "codec": codec, "prompt_duration": 0.5}
    run_script("voice_cloning/prepare", snac=snac_checkpoint(), **shared)
    check_training("voice_cloning/train", max_duration=1.5, epochs=6, **shared, **SMALL)

    Path("mix.yaml").write_text("corpora: {one: data/voice_cloning, two: data/voice_cloning}\nby: cuts\n")
    run_script("voice_cloning/train", mixture="mix.yaml", epochs=1, precision="bfloat16", **shared, **SMALL)
    assert sum(record["cuts"] for record in training_log("exp/voice_cloning")) == 6


def test_prompts_from_other_clips_need_speakers_except_in_ljspeech(run_script, ljspeech):
    run_script("voice_cloning/prepare", corpus=ljspeech.rename("unnamed"), untrained=True)
    assert "one_speaker" in run_script("voice_cloning/train", untrained=True, status=2)
    run_script("voice_cloning/train", untrained=True, one_speaker=True, max_steps=1, **SMALL)


def test_aishell_asr(run_script, check_training, tmp_path):
    write_aishell(tmp_path / "download")
    run_script("aishell_asr/prepare")
    characters = json.loads(Path("data/aishell_asr/vocabulary.json").read_bytes())["characters"]
    assert characters == sorted(set("甚至出现交易几乎停滞的A情况"))
    log = check_training("aishell_asr/train", max_duration=2, epochs=6, **SMALL)
    assert log[-1]["validation_loss"] < log[0]["loss"]
    run_script("aishell_asr/train", m=7, n=6, centered=True, max_steps=1, precision="bfloat16", **SMALL)


def test_aishell_asr_takes_a_corpus_without_splits(run_script, training_log, ljspeech):
    run_script("aishell_asr/prepare", corpus=ljspeech)
    run_script("aishell_asr/train", max_steps=1, **SMALL)
    assert training_log("exp/aishell_asr")[0]["cuts"] == 3


def test_a_recipe_trains_on_no_recording_that_is_held_out(run_script, training_log, cuts):
    write_parts(Path("corpus"), {"train": cuts, "dev": [cuts[1].with_id("a")], "test": [cuts[2].with_id("b")]})
    run_script("aishell_asr/prepare", corpus="corpus")
    Path("mix.yaml").write_text("corpora: {one: data/aishell_asr}")
    for settings in ({}, {"mixture": "mix.yaml"}):
        refusal = run_script("aishell_asr/train", status=1, n=1, **settings)
        assert "Rejected 2" in refusal and "the same recording as b" in refusal
    run_script("aishell_asr/train", n=1, epochs=1, bad_cuts="skip", **SMALL)
    assert sum(record["cuts"] for record in training_log("exp/aishell_asr")) == 4


def test_a_recipe_runs_a_manifests_commands_only_when_allowed(run_script, cuts):
    for cut in cuts:
        source = cut.recording.sources[0]
        source.type, source.source = "command", f"touch ran; cat '{source.source}'"
    write_parts(Path("corpus"), {"": cuts})
    run_script("aishell_asr/prepare", corpus="corpus")
    assert "--run-commands" in run_script("aishell_asr/train", status=2) and not Path("ran").exists()
    run_script("aishell_asr/train", run_commands="yes", n=1, max_steps=1, **SMALL)
    assert Path("ran").exists()


def test_a_recipe_passes_on_the_options_of_the_corpus(run_script, ljspeech):
    run_script("aishell_asr/prepare", corpus=ljspeech, **{"corpus_options.columns.text": 2})
    assert "N" in json.loads(Path("data/aishell_asr/vocabulary.json").read_bytes())["characters"]


def test_whisper_finetuning(run_script, training_log, ljspeech):
    """The real whisper-tiny, on one clip and with its encoder frozen, since a step takes seconds."""
    (ljspeech / "metadata.csv").write_text(f"clip0|Why is\nclip1|{'far too long ' * 200}\n")
    assert "clip1: The label has 604 tokens" in run_script("whisper_finetuning/prepare")
    assert "clip1: The label has 604 tokens" in run_script("whisper_finetuning/train", status=1)
    for epochs in (1, 2):
        run_script("whisper_finetuning/train", epochs=epochs, freeze_encoder=True, bad_cuts="skip")
    first, second = training_log("exp/whisper_finetuning")
    assert second["loss"] < first["loss"]

    saved = WhisperForConditionalGeneration.from_pretrained("exp/whisper_finetuning/model").state_dict()
    torch.testing.assert_close(saved, torch.load("exp/whisper_finetuning/checkpoint.pt", mmap=True)["model"])
    assert WhisperProcessor.from_pretrained("exp/whisper_finetuning/model").feature_extractor.feature_size == 80


def test_whisper_with_lora_logs_the_word_errors_of_the_model_that_it_saves(run_script, training_log, tmp_path):
    for split, start in {"train": 0.3, "dev": 3.5}.items():
        write_cut(tmp_path / "corpus" / split / "a.wav", speech(1.5, 16000, start), 16000)
        (tmp_path / "corpus" / split / "metadata.csv").write_text("file_name,text\na.wav,Bees are why it is so\n")
    run_script("whisper_finetuning/prepare", corpus="corpus")
    run_script("whisper_finetuning/train", epochs=1, freeze_encoder=True, tune="lora", learning_rate=1e-4)

    folder = "exp/whisper_finetuning/model"
    saved = WhisperForConditionalGeneration.from_pretrained(folder).state_dict()
    pretrained = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").state_dict()
    changed = [name for name in pretrained if not torch.equal(saved[name], pretrained[name])]
    assert len(changed) == 4 * 10 and all(name.startswith("model.decoder.layers") for name in changed)
    (heard,) = Transcriber(folder, "en").transcribe([speech(1.5, 16000, 3.5)])
    expected = error_rates(["Bees are why it is so"], [heard.text], ["en"]).wer
    assert training_log("exp/whisper_finetuning")[0]["validation_wer"] == expected > 0


def test_voice_cloning_takes_any_field_of_codes(run_script, training_log, tmp_path):
    codes, codec = np.arange(20).reshape(10, 2), {"codebook_size": 20, "frame_shift": 0.1}
    cuts = [with_field(cut, "own", codes, tmp_path, **codec) for cut in write_cuts(tmp_path / "audio", [1, 1])]
    write_parts(Path("corpus"), {"": cuts})
    shared = {"untrained": True, "codec": "own"}
    run_script("voice_cloning/prepare", corpus="corpus", **shared)
    run_script("voice_cloning/train", max_steps=1, one_speaker=True, **shared, **SMALL)
    assert training_log("exp/voice_cloning")[0]["cuts"] == 2
    assert "no field 'dac'" in run_script(
        "voice_cloning/prepare", corpus="corpus", untrained=True, codec="dac", status=2
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"epoch": 2}, "Did you mean 'epochs'?"), ({"epochs": 0}, "at least 1"), ({}, "Run prepare.py first")],
)
def test_wrong_calls_are_explained(run_script, settings, message):
    assert message in run_script("aishell_asr/train", status=2, **settings)
