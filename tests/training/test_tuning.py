"""Frozen weights, LoRA, and :func:`finetune` with them."""

import copy
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from lhotse import CutSet
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from lhotse_ext import ConfigError, DataError, OrpheusDataset
from lhotse_ext.training import FinetuningConfig, extend_vocabulary, finetune, memory, tuning
from tests.spoken import coded, tiny_llama, tokenizer
from tests.trainers import forking

RELEASED = Path(__file__).parents[1] / "fixtures" / "weights-1"
TEXT_SIZE = tokenizer().get_vocab_size()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("tune", ["frozen", "lora"])
def test_only_the_chosen_weights_learn_and_a_plain_model_is_left(tmp_path, tune, tied):
    model, ids = tiny_llama(20, tie_word_embeddings=tied), torch.arange(10, 20)[None]
    before = copy.deepcopy(model.state_dict())
    with tuning(model, tune, 2, range(15, 20)):
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.1)
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        learned = model(ids).logits
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(ids).logits, learned, atol=1e-4, rtol=1e-4)
    for name, weight in saved.state_dict().items():
        if "embed_tokens" in name or "lm_head" in name:
            assert (weight != before[name]).any(1).tolist() == [False] * 15 + [True] * 5
        else:
            assert torch.equal(weight, before[name]) == (tune == "frozen" or "norm" in name), name


@pytest.fixture
def folder(tmp_path):
    dataset = OrpheusDataset(tokenizer(), field="own")
    cuts = [coded(tmp_path, f"clip{n}", "The sky", n, "own", 2, 16) for n in range(2, 12)]
    CutSet.from_cuts(map(dataset.with_num_tokens, cuts)).to_file(tmp_path / "cuts.jsonl")
    return tmp_path


def run(folder, name, model=None, **settings):
    """Fine-tune a tiny model, and give the saved weights."""
    config = FinetuningConfig(
        **{"max_tokens": 40, "epochs": 2, "tune": "lora", "lora_rank": 2, "learning_rate": 0.01}
        | {"checkpoint_every": 2}
        | settings,
        data_dir=folder / "none",
        output_dir=folder / name,
    )
    model, text = model or tiny_llama(TEXT_SIZE), PreTrainedTokenizerFast(tokenizer_object=tokenizer())
    dataset, cuts = OrpheusDataset(text, field="own", packed=config.pack), CutSet.from_file(folder / "cuts.jsonl")
    new_ids = extend_vocabulary(model, text, dataset.layout_for(cuts).vocab_size)
    finetune(model, text, dataset, cuts, cuts, config, new_ids=new_ids)
    return weights(folder / name)


def weights(output_dir):
    return (output_dir / "model/model.safetensors").read_bytes()


def one_rank(job):
    model, steps = tiny_llama(TEXT_SIZE), []

    def kill_in_time(module, *_):
        steps.extend([None] * module.training)
        if len(steps) == job["dies_in"]:
            os.kill(os.getpid(), signal.SIGKILL)

    model.register_forward_pre_hook(kill_in_time)
    run(Path(job["folder"]), job["name"], model)


def test_two_ranks_that_are_killed_resume_to_the_same_model(folder):
    with forking.rank_server(
        __name__, "lhotse_ext.training.trainer", "peft", "transformers.models.llama.modeling_llama"
    ) as start:
        for name, dies_in in [("whole", None), ("parts", 4), ("parts", None)]:
            job = {"folder": str(folder), "name": name, "dies_in": dies_in}
            status = start(f"{__name__}:one_rank", job, forking.torchrun_variables(2), folder / "output")
            assert status == bool(dies_in), (folder / "output").read_text()
            assert not dies_in or [path.name for path in (folder / name).iterdir()] == ["checkpoint-2"]
    assert weights(folder / "parts") == weights(folder / "whole")


def test_a_checkpoint_holds_no_frozen_weights_and_resumes_only_its_own_model(folder):
    run(folder, "run", max_steps=2, pack=True)
    names = torch.load(folder / "run/checkpoint-2/trained.pt")["model"]
    assert all("lora_" in name or name.endswith(".rows") for name in names)
    other = tiny_llama(TEXT_SIZE)
    other.model.norm.weight.data += 1
    for settings in ({"tune": "whole"}, {"tune": "frozen"}, {"lora_rank": 3}, {"model": other}):
        with pytest.raises(ConfigError, match="is of another model"):
            run(folder, "run", pack=True, **settings)


def test_a_resumed_run_takes_the_present_settings(folder):
    before = run(folder, "run", max_steps=2, warmup_steps=1)
    assert run(folder, "run", max_steps=4, warmup_steps=1, learning_rate=0, checkpoint_every=1) == before
    assert (folder / "run/checkpoint-3").exists()


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_nothing(folder):
    with pytest.raises(DataError, match="not finite at step 2"):
        run(folder, "run", tune="whole", learning_rate=1e30)
    assert not list((folder / "run").iterdir())


def counted_llama():
    """Its weights owe nothing to a random generator, so a stored checkpoint stays that of this model."""
    model = tiny_llama(TEXT_SIZE)
    for weight in model.parameters():
        weight.data.copy_(torch.arange(weight.numel()).reshape(weight.shape) % 7 / 8)
    return model


def test_a_stored_trained_pt_is_resumed(folder):
    run(folder, "run", counted_llama(), max_steps=2, learning_rate=0)
    shutil.copy(RELEASED / "trained.pt", folder / "run/checkpoint-2")
    run(folder, "run", model := counted_llama(), max_steps=2)
    rows = torch.load(RELEASED / "trained.pt")["model"]["lm_head.parametrizations.weight.0.rows"]
    assert torch.equal(model.lm_head.weight[TEXT_SIZE:], rows)


def saved_limit(output_dir):
    return json.loads(max(output_dir.glob("checkpoint-*/sampler_state.json")).read_text())["limits"]["max_tokens"]


def with_room_for(tokens):
    def refuse_more(model, arguments, inputs):
        if inputs["input_ids"].numel() > tokens:
            raise torch.OutOfMemoryError

    model = tiny_llama(TEXT_SIZE, attention_dropout=0.1)
    model.register_forward_pre_hook(refuse_more, with_kwargs=True)
    return model


def test_auto_trains_as_its_limit_would_and_keeps_it_on_a_resume(folder):
    too_long = coded(folder, "long", "", 200, "own", 2, 16)  # It has no text, so its length must not count.
    too_long.num_tokens = 410
    (CutSet.from_file(folder / "cuts.jsonl").to_eager() + CutSet([too_long])).to_file(folder / "cuts.jsonl")
    settings = {"tune": "whole", "bad_cuts": "skip"}
    run(folder, "auto", with_room_for(100), max_tokens="auto", max_steps=2, **settings)
    assert 80 <= (limit := saved_limit(folder / "auto")) <= 100
    resumed = run(folder, "auto", with_room_for(1000), max_tokens="auto", max_steps=4, **settings)
    assert resumed == run(folder, "number", with_room_for(100), max_tokens=limit, max_steps=4, **settings)
    with pytest.raises(ValueError, match="clip11"):
        run(folder, "none", with_room_for(31), max_tokens="auto", **settings)


def test_auto_leaves_room_for_the_optimiser_in_the_main_memory(folder, monkeypatch):
    monkeypatch.setattr(memory, "_free_memory", lambda: 2_000_000)
    run(folder, "alone", max_tokens="auto", max_steps=1, tune="whole")
    model = tiny_llama(TEXT_SIZE)
    model.idle = torch.nn.Parameter(torch.zeros(125_000))  # AdamW's averages of it take half of the memory.
    run(folder, "crowded", model, max_tokens="auto", max_steps=1, tune="whole")
    assert 0.3 < saved_limit(folder / "crowded") / saved_limit(folder / "alone") < 0.7
