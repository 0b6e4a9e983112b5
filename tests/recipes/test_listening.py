"""speech_chat and speech_to_speech from a table to answers, with a tiny Whisper and a tiny language model."""

import json
import os
import runpy
import signal
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from lhotse import CutSet
from safetensors.torch import load_file

from lhotse_ext import load_field, prepare
from lhotse_ext.training import SpeechLanguageModel
from tests.recipes.conftest import RECIPES
from tests.spoken import chat_tokenizer, tiny_llama
from tests.support import write_cuts, write_whisper
from tests.trainers import forking

ANSWERS = {"Who?": ["Hello", "world"], "What?": ["sky", "blue"]}
QUIET = {"log_every": 1000, "warmup_steps": 0, "learning_rate": 0.02}


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(name):
    return list(map(json.loads, Path(name).read_text().splitlines()))


@pytest.fixture
def shared(run_script, tmp_path, whisper_checkpoint):
    write_cuts(tmp_path / "audio", [0.3, 0.42, 0.16, 0.23, 0.35])
    chat_tokenizer().save_pretrained("tiny")
    tiny_llama(len(chat_tokenizer()), tie_word_embeddings=True).save_pretrained("tiny")
    return {"whisper": whisper_checkpoint}


@pytest.fixture
def chat(run_script, shared):
    rows = [
        {"audio": f"audio/clip{number}.wav", "instruction": instruction, "answer": answer, "split": "train"}
        for instruction, answers in ANSWERS.items()
        for number, answer in enumerate(answers)
    ]
    write_rows("chat.jsonl", [*rows, rows[0] | {"audio": "audio/clip4.wav", "split": "dev"}])
    shared |= {"model": "tiny", "system": "is"}
    run_script("speech_chat/prepare", corpus="chat.jsonl", **shared)
    return shared | QUIET


def test_speech_chat_in_two_stages(run_script, chat, tmp_path):
    first = Path("exp/speech_chat/model")
    run_script("speech_chat/finetune", epochs=1, store_embeddings=False, speed_change=0.1, **chat)
    frozen, before = load_file(first / "model.safetensors"), load_file("tiny/model.safetensors")
    assert frozen.keys() == before.keys() and all(torch.equal(frozen[name], before[name]) for name in before)
    assert not [path for path in first.iterdir() if bytes(tmp_path.parent) in path.read_bytes()]

    chat["model"] = first
    run_script("speech_chat/finetune", output_dir="still", **chat | {"learning_rate": 0})
    assert (first / "projector.safetensors").read_bytes() == Path("still/model/projector.safetensors").read_bytes()
    assert "takes 4 frames" in run_script("speech_chat/finetune", output_dir="other", stack=2, status=2, **chat)
    run_script("speech_chat/finetune", output_dir="second", tune="whole", pack=True, epochs=70, **chat)

    asking = {"model": "second/model", "whisper": chat["whisper"], "batch_size": 3}
    assert "4 of 4 (100.0%)" in run_script("speech_chat/generate", input="chat.jsonl", part="train", **asking)
    assert [row["text"] for row in read_rows("answers.jsonl")] == ["Hello", "world", "sky", "blue"]
    assert "clip1: blue" in run_script("speech_chat/generate", input="audio/clip1.wav", instruction="What?", **asking)

    write_whisper(tmp_path / "another", seed=1)
    resuming = chat | {"model": "tiny", "whisper": "another", "store_embeddings": False}
    assert "is of another model" in run_script("speech_chat/finetune", status=2, **resuming)
    asking |= {"input": "chat.jsonl", "part": "dev"}
    for wrong, message in [
        ({"whisper": "null"}, "Set whisper"),
        ({"whisper": "another"}, "not the Whisper"),
        ({"model": "tiny"}, "no model with a projector"),
        ({"part": "null"}, "'train', 'dev'"),
        ({"output": "chat.jsonl"}, "exists already"),
    ]:
        assert message in run_script("speech_chat/generate", status=2, **asking | wrong)


def test_speech_to_speech_answers_with_text_and_speech(run_script, shared, mimi):
    rows = [
        {"id": text, "question_audio": f"audio/clip{n}.wav", "answer_audio": f"audio/clip{n + 2}.wav", "answer": text}
        for n, text in enumerate(["Hello", "The sky"])
    ]
    write_rows("pairs.jsonl", rows)
    shared |= {"tokenizer": "tiny", "field": "mimi"}
    run_script("speech_to_speech/prepare", corpus="pairs.jsonl", aligner="null", **shared)
    # With LoRA the codes can be learnt only if their new embeddings train.
    output = run_script("speech_to_speech/finetune", tune="lora", epochs=90, **shared | QUIET)
    output += run_script("speech_to_speech/train", max_steps=1, width=16, **shared)
    assert "counts wrongly" not in output

    asking = {"whisper": shared["whisper"], "temperature": 0, "max_duration": 0.4}
    assert "2 of 2" in run_script("speech_to_speech/generate", input="pairs.jsonl", **asking)
    said = {cut.id: cut for cut in prepare("answers", "said").parts[""]}
    for cut in CutSet.from_file("data/speech_to_speech/cuts_target.jsonl.gz"):
        (answer,) = (each for each in said.values() if each.supervisions[0].text == cut.id)
        np.testing.assert_allclose(answer.load_audio()[0], mimi.decode(load_field(cut, "mimi")), atol=1e-4)
    assert "clip1: The sky" in run_script("speech_to_speech/generate", input="audio/clip1.wav", **asking)
    np.testing.assert_allclose(soundfile.read("answer.wav")[0], answer.load_audio()[0], atol=1e-4)
    assert "holds the questions" in run_script("speech_to_speech/generate", input="answer.wav", status=2, **asking)


def one_rank(job):
    """Run finetune.py, and die in the middle of the step ``job["kill"]``."""
    os.chdir(job["folder"])
    forward, calls = SpeechLanguageModel.forward, count(1)

    def until_killed(self, labels, **inputs):
        if self.training and next(calls) == job["kill"]:
            os.kill(os.getpid(), signal.SIGKILL)
        return forward(self, labels=labels, **inputs)

    SpeechLanguageModel.forward = until_killed
    runpy.run_path(str(RECIPES / "speech_chat/finetune.py"))["main"](job["arguments"], standalone_mode=False)


def test_two_ranks_that_were_killed_end_with_the_same_model(chat, tmp_path):
    chat |= {"tune": "lora", "max_tokens": 64, "epochs": 3, "checkpoint_every": 3}
    chat |= {"store_embeddings": False, "speed_change": 0.1}
    with forking.rank_server(
        __name__, "peft", "lhotse_ext.training.trainer", "transformers.models.llama.modeling_llama"
    ) as start:

        def run(name, kill=None):
            arguments = [f"{key}={value}" for key, value in (chat | {"output_dir": name}).items()]
            job = {"folder": str(tmp_path), "arguments": arguments, "kill": kill}
            return start(f"{__name__}:one_rank", job, forking.torchrun_variables(2), tmp_path / "log")

        assert (run("whole"), run("parts", kill=5)) == (0, 1), Path("log").read_text()
        assert [path.name for path in Path("parts").iterdir()] == ["checkpoint-3"]
        assert run("parts", kill=4) == 0, Path("log").read_text()  # Only three steps are left.
    for name in ("model.safetensors", "projector.safetensors"):
        assert Path("whole/model", name).read_bytes() == Path("parts/model", name).read_bytes()
    assert Path("whole/model/model.safetensors").read_bytes() != Path("tiny/model.safetensors").read_bytes()
