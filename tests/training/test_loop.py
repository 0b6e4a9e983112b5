import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lhotse import CutSet

from lhotse_ext import ConfigError, DataError
from lhotse_ext.training import TrainingConfig, checked_loaders
from lhotse_samplers import Mixture, SingleCutSampler
from tests.training import toy
from tests.training.toy import new_model, run, weights

RELEASED = Path(__file__).parents[1] / "fixtures" / "checkpoint-1"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def damage(cut):
    Path(cut.recording.sources[0].source).write_bytes(b"not audio")


def test_the_loss_falls_and_every_cut_comes_once_an_epoch(cuts, tmp_path):
    records = run(cuts, tmp_path, epochs=8, validate=True, checkpoint_every=10)
    assert records == read_lines(tmp_path / "log.jsonl")
    assert [(r["epoch"], r["cuts"]) for r in records] == [(epoch, 2) for epoch in range(8) for _ in range(3)]
    assert records[-1]["loss"] < records[0]["loss"] / 2
    validation = {r["step"]: r["validation_loss"] for r in records if "validation_loss" in r}
    assert list(validation) == [10, 20, 24]
    assert validation[24] < validation[10]


@pytest.mark.parametrize(("stop", "workers", "streamed"), [(1, 0, False), (3, 0, False), (4, 2, False), (3, 0, True)])
def test_a_resumed_run_ends_with_the_same_weights(cuts, tmp_path, stop, workers, streamed):
    if streamed:
        cuts.to_file(tmp_path / "cuts.jsonl")
        cuts = CutSet.from_jsonl_lazy(tmp_path / "cuts.jsonl").filter(bool)
    whole = run(cuts, tmp_path / "whole", warmup_steps=2)
    assert len(run(cuts, tmp_path / "parts", warmup_steps=2, max_steps=stop, num_workers=workers)) == stop
    assert run(cuts, tmp_path / "parts", warmup_steps=2) == whole[stop:]
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))
    assert run(cuts, tmp_path / "parts") == []


def test_a_crash_while_saving_costs_only_the_steps_since_the_last_checkpoint(cuts, tmp_path, monkeypatch):
    whole = run(cuts, tmp_path / "whole")
    save = torch.save

    def save_until_the_disk_is_full(state, path):
        if state["step"] > 4:
            path.write_bytes(b"half")
            raise OSError(28, "No space left on device")
        save(state, path)

    with monkeypatch.context() as patch, pytest.raises(DataError, match="No space left"):
        patch.setattr(torch, "save", save_until_the_disk_is_full)
        run(cuts, tmp_path / "parts", checkpoint_every=4)
    assert run(cuts, tmp_path / "parts") == whole[4:]
    assert read_lines(tmp_path / "parts/log.jsonl") == whole


def test_a_run_goes_on_with_smaller_batches_and_more_epochs(cuts, tmp_path):
    run(cuts, tmp_path, epochs=1, max_steps=1)
    assert [r["cuts"] for r in run(cuts, tmp_path, epochs=1, max_cuts=1)] == [1] * 4
    assert [r["epoch"] for r in run(cuts, tmp_path, epochs=2, max_cuts=3)] == [1, 1]


def test_a_checkpoint_of_other_data_or_another_model_is_refused_and_kept(cuts, tmp_path):
    run(cuts, tmp_path, max_steps=1)
    before = weights(tmp_path)
    with pytest.raises(DataError, match=r"Cannot resume from .*checkpoint\.pt"):
        run(cuts.subset(first=5), tmp_path)
    with pytest.raises(ConfigError, match="of another model"):
        run(cuts, tmp_path, new_model(width=32))
    assert torch.equal(weights(tmp_path), before)


def test_a_released_checkpoint_goes_on_as_its_release_did(cuts, tmp_path):
    cuts[4].supervisions[0].text = " "
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    records = run(cuts, folder, new_model(dropout=False), bad_cuts="skip", warmup_steps=2)
    expected = json.loads((RELEASED / "expected.json").read_text())
    assert records == [pytest.approx(record, rel=1e-4) for record in expected]


@pytest.mark.parametrize("place", [0, 0.2, 0.5, 0.8, 0.995])
def test_a_checkpoint_with_zeroed_bytes_is_refused_and_kept(cuts, tmp_path, place):
    content = bytearray((RELEASED / "checkpoint.pt").read_bytes())
    start = int(len(content) * place)
    content[start : start + 500] = bytes(500)
    (tmp_path / "checkpoint.pt").write_bytes(content)
    with pytest.raises(ConfigError, match=r"checkpoint\.pt is damaged"):
        run(cuts, tmp_path)
    assert (tmp_path / "checkpoint.pt").read_bytes() == content


def test_accumulated_batches_count_as_one(cuts, tmp_path):
    cuts[0].supervisions[0].text = "A text that is much longer than the next batch's"
    options = {"shuffle": False, "epochs": 2}
    large = run(cuts, tmp_path / "large", new_model(dropout=False), max_cuts=4, **options)
    small = run(cuts, tmp_path, new_model(dropout=False), max_cuts=1, gradient_accumulation_steps=4, **options)
    assert [record["cuts"] for record in small] == [4, 2, 4, 2]
    assert small == [pytest.approx(record, rel=1e-4) for record in large]


def test_bfloat16_rounds_the_forward_pass_but_not_the_weights(cuts, tmp_path):
    exact = run(cuts, tmp_path / "exact", new_model(dropout=False), validate=True)
    rounded = run(cuts, tmp_path, new_model(dropout=False), validate=True, precision="bfloat16")
    assert rounded != exact and rounded == [pytest.approx(record, rel=0.02) for record in exact]
    assert weights(tmp_path).dtype == torch.float32


def test_a_url_is_refused_as_the_output():
    with pytest.raises(ConfigError, match="s3://bucket/run is a URL"):
        TrainingConfig(output_dir=Path("s3://bucket/run"))


def test_an_unusable_cut_of_a_mixture_costs_no_other_corpus_its_cut_of_that_id(cuts, tmp_path):
    flawed = CutSet.from_cuts(cut.drop_supervisions() if cut.id == "clip4" else cut for cut in cuts)
    mixture = Mixture({"sound": cuts, "flawed": flawed}, by="cuts")
    with pytest.raises(DataError, match=r"clip4: .*'flawed'"):
        run(mixture, tmp_path)
    records = run(mixture, tmp_path, epochs=1, bad_cuts="skip")
    assert (sum(r["cuts"] for r in records), sum(r["dropped"] for r in records)) == (11, 0)


def test_unusable_cuts_are_named_before_the_first_step(cuts, tmp_path):
    cuts[4].supervisions[0].text = " "
    with pytest.raises(DataError, match="clip4: The transcript is empty"):
        run(cuts, tmp_path)
    assert not (tmp_path / "log.jsonl").exists()
    assert [row["id"] for row in read_lines(tmp_path / "unusable.jsonl")] == ["clip4"]
    for mode, dropped in [("skip", 0), ("unchecked", 1)]:
        records = run(cuts, tmp_path / mode, epochs=1, bad_cuts=mode)
        assert (sum(r["cuts"] for r in records), sum(r["dropped"] for r in records)) == (5, dropped)


def test_a_step_without_cuts_changes_no_weight(cuts, tmp_path):
    damage(cuts[1])
    run(cuts, tmp_path, max_cuts=1, shuffle=False, max_steps=1)
    before = weights(tmp_path)
    (record,) = run(cuts, tmp_path, max_cuts=1, shuffle=False, max_steps=2, bad_cuts="skip")
    assert (record["loss"], record["cuts"], record["dropped"]) == (None, 0, 1)
    assert torch.equal(weights(tmp_path), before)


def test_a_run_without_one_readable_cut_fails(cuts, tmp_path):
    for cut in cuts:
        damage(cut)
    with pytest.raises(DataError, match="No cut could be used"):
        run(cuts, tmp_path, bad_cuts="skip", max_steps=1)
    assert not (tmp_path / "checkpoint.pt").exists()


def test_a_loss_that_is_not_finite_names_its_cuts(cuts, tmp_path):
    with pytest.raises(DataError, match="not finite at step 1, on the cuts clip0, clip1"):
        run(cuts, tmp_path, shuffle=False, loss=lambda model, batch: (model(**batch)[0] * torch.nan, 1))


def test_two_ranks_train_as_one_even_when_a_rank_loses_its_whole_batch(cuts, tmp_path):
    damage(cuts[1])
    cuts[2].supervisions[0].text = "A text that is much longer than the other rank's"
    unusable = cuts[0].with_id("unusable").drop_supervisions()
    cuts = CutSet.from_cuts([*cuts, unusable])
    cuts.to_file(tmp_path / "cuts.jsonl")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, toy.__file__, tmp_path], check=True, timeout=300)

    alone = run(cuts, tmp_path / "alone", new_model(dropout=False), shuffle=False, bad_cuts="skip")
    together = read_lines(tmp_path / "ranks/log.jsonl")
    assert [(r["cuts"], r["dropped"]) for r in together] == [(1, 1), (2, 0), (2, 0)] * 3
    assert [r["loss"] for r in together] == pytest.approx([r["loss"] for r in alone], rel=1e-4)


@pytest.mark.parametrize(("bad_cuts", "message"), [("stop", "bad_cuts=skip"), ("skip", "Most cuts are lost")])
def test_a_run_that_resumes_while_its_audio_is_offline_saves_nothing(cuts, tmp_path, bad_cuts, message):
    whole = run(cuts, tmp_path / "whole", epochs=4)
    run(cuts, tmp_path / "parts", max_steps=4)
    (tmp_path / "audio").rename(tmp_path / "away")
    with pytest.raises(DataError, match=message):
        run(cuts, tmp_path / "parts", epochs=4, bad_cuts=bad_cuts, checkpoint_every=1)

    config = TrainingConfig(output_dir=tmp_path / "other loop", bad_cuts=bad_cuts)
    with (
        checked_loaders(toy.Spelling(), SingleCutSampler(cuts, max_cuts=2), config) as (loader, _),
        pytest.raises(DataError, match=message),
    ):
        list(loader)
    (tmp_path / "away").rename(tmp_path / "audio")
    assert run(cuts, tmp_path / "parts", epochs=4) == whole[4:]


def test_a_run_goes_on_without_the_cuts_that_have_become_unusable_since_its_checkpoint(cuts, tmp_path):
    cuts[0].supervisions[0].text = " "
    run(cuts, tmp_path, epochs=1, bad_cuts="skip")
    cuts[3].supervisions[0].text = " "
    with pytest.raises(DataError, match="clip3"):
        run(cuts, tmp_path, epochs=2)
    for epochs in (2, 3):
        assert sum(record["cuts"] for record in run(cuts, tmp_path, epochs=epochs, bad_cuts="skip")) == 4


def test_a_run_does_not_resume_once_most_of_its_cuts_have_become_unusable(cuts, tmp_path):
    run(cuts, tmp_path, epochs=1)
    for cut in cuts.subset(first=4):
        cut.supervisions[0].text = " "
    for _ in range(2):
        with pytest.raises(DataError, match="Most cuts are lost: 4 of the 6"):
            run(cuts, tmp_path, bad_cuts="skip")
    assert len(read_lines(tmp_path / "log.jsonl")) == 3


@pytest.mark.parametrize("name", ["log.jsonl", "unusable.jsonl"])
def test_another_programs_file_is_replaced_only_when_asked(cuts, tmp_path, name):
    (tmp_path / name).write_text('{"step": 1, "accuracy": 0.5}\n')
    with pytest.raises(ConfigError, match="overwrite"):
        run(cuts, tmp_path)
    assert "accuracy" in (tmp_path / name).read_text()
    run(cuts, tmp_path, max_steps=1, overwrite=True)


def test_the_best_weights_are_kept_across_resumes_and_forgotten_with_the_checkpoint(cuts, tmp_path):
    def run_with(errors, **settings):
        model, counts = new_model(), iter(errors)
        settings |= {"validate": True, "max_cuts": 6, "checkpoint_every": 1}
        records = run(cuts, tmp_path / "run", model, word_errors=lambda *_: (next(counts), 10), **settings)
        assert [record["validation_wer"] for record in records] == [count / 10 for count in errors]
        return torch.nn.utils.parameters_to_vector(model.parameters())

    second = run_with([5, 3], epochs=2)
    assert torch.equal(second, weights(tmp_path / "run"))
    assert torch.equal(run_with([4, 6], epochs=4), second) and torch.equal(run_with([], epochs=4), second)
    assert torch.equal(run_with([3], epochs=5), weights(tmp_path / "run"))  # Its loss is the lower.
    run(cuts, tmp_path / "plain", max_cuts=6, epochs=5)
    assert torch.equal(weights(tmp_path / "plain"), weights(tmp_path / "run"))

    (tmp_path / "run/checkpoint.pt").unlink()
    assert torch.equal(run_with([9], epochs=1), weights(tmp_path / "run"))
    (tmp_path / "run/checkpoint.pt").rename(tmp_path / "run/best.pt")
    with pytest.raises(ConfigError, match=r"best\.pt exists already"):
        run_with([])


def test_a_stored_best_pt_is_kept_until_a_better_one_comes(cuts, tmp_path):
    run(cuts, tmp_path, max_steps=1)
    stored = torch.load(shutil.copy(RELEASED.with_name("weights-1") / "best.pt", tmp_path))
    run(cuts, tmp_path, model := new_model(), max_steps=2, validate=True, word_errors=lambda *_: (2, 10))
    torch.testing.assert_close(model.state_dict(), stored["model"])
