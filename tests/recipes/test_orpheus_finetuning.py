"""From a corpus and a pretrained model to a WAV file, with Mimi's trained weights and a tiny language model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet
from transformers import AutoModelForCausalLM, AutoTokenizer, BloomConfig, LlamaConfig, PreTrainedTokenizerFast

from lhotse_ext import load_field, prepare, relocate
from tests.spoken import tokenizer
from tests.support import write_cuts

TEXTS = ["The sky", "is blue"]
SHARED = {"tokenizer": "tiny", "field": "mimi"}


def write_model(folder, config_type, **sizes):
    text = PreTrainedTokenizerFast(tokenizer_object=tokenizer())
    text.save_pretrained(folder)
    torch.manual_seed(0)
    config = config_type(vocab_size=len(text), hidden_size=32, num_hidden_layers=1, num_attention_heads=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


@pytest.fixture
def prepared(run_script, tmp_path):
    write_model(tmp_path / "tiny", LlamaConfig, intermediate_size=64)
    for split, durations in {"train": [0.3, 0.22], "validation": [0.2]}.items():
        cuts = write_cuts(tmp_path / "corpus" / split, durations)
        rows = [f"{cut.id}.wav,{text}\n" for cut, text in zip(cuts, TEXTS, strict=False)]
        (tmp_path / "corpus" / split / "metadata.csv").write_text("".join(["file_name,text\n", *rows]))
    run_script("orpheus_tts/prepare", corpus="corpus", **SHARED)
    return tmp_path / "data/orpheus_tts"


def test_a_fine_tuned_model_says_what_it_was_taught(run_script, prepared, mimi):
    settings = {**SHARED, "learning_rate": 0.02, "pack": True, "log_every": 100}
    for epochs in (30, 60):  # The second run resumes the first.
        run_script("orpheus_tts/finetune", epochs=epochs, **settings)
    history = json.loads(Path("exp/orpheus_finetuned/checkpoint-60/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [30, 60]

    saved = Path("exp/orpheus_finetuned/model")
    size = tokenizer().get_vocab_size() + 10 + 8 * 2048
    assert AutoModelForCausalLM.from_pretrained(saved).config.vocab_size == size
    assert len(AutoTokenizer.from_pretrained(saved)) == size

    run_script("orpheus_tts/generate", texts=prepared / "cuts.jsonl.gz", temperature=0)
    (said,) = prepare("speech", "said").parts.values()
    taught = {cut.supervisions[0].text: cut for cut in CutSet.from_file(prepared / "cuts.jsonl.gz")}
    for cut in said:
        audio, rate = cut.load_audio()[0], cut.sampling_rate
        assert rate == 24000
        np.testing.assert_allclose(
            audio, mimi.decode(load_field(taught.pop(cut.supervisions[0].text), "mimi")), atol=1e-4
        )
    assert not taught
    Path("lines.txt").write_text("The\n\nsky\nis\n")
    assert "Wrote 3" in run_script("orpheus_tts/generate", texts="lines.txt", batch_size=2, max_duration=0.08)
    soundfile.write("mine.wav", audio[:100], rate)
    assert "exists already" in run_script("orpheus_tts/generate", text="The", output="mine.wav", status=2)
    assert "breaks off" in run_script("orpheus_tts/generate", text="The blue", max_duration=0.08)
    assert soundfile.info("speech.wav").duration == 0.08
    assert "does not record" in run_script("orpheus_tts/generate", text="The", model="tiny", status=2)

    run_script("orpheus_tts/finetune", model=saved.resolve(), output_dir=Path("again").resolve(), **SHARED)
    assert not [path for path in Path("again/model").iterdir() if bytes(Path.cwd()) in path.read_bytes()]
    shutil.copytree(saved, "theirs/model")
    assert "exists already" in run_script("orpheus_tts/finetune", output_dir="theirs", status=2, **SHARED)
    assert json.loads(Path("again/model/config.json").read_text())["vocab_size"] == size


def test_the_folder_can_be_moved_and_bad_settings_are_refused(run_script, prepared, tmp_path):
    moved = Path(shutil.move(prepared, tmp_path / "moved"))
    relocate(moved)
    assert all(len(load_field(cut, "mimi")) for cut in CutSet.from_file(moved / "cuts_dev.jsonl.gz"))

    write_model(tmp_path / "bloom", BloomConfig)
    settings = {**SHARED, "data_dir": moved}
    assert "see each other" in run_script("orpheus_tts/finetune", model="bloom", pack=True, status=2, **settings)
    run_script("orpheus_tts/finetune", model="bloom", **settings)
    assert "Cannot load 'corpus'" in run_script("orpheus_tts/finetune", model="corpus", status=2, **settings)
    assert "is a URL" in run_script("orpheus_tts/finetune", output_dir="s3://bucket/run", status=2, **settings)
