"""The loop on several real ranks, under the variables of torchrun and of srun."""

import json
import os

import pytest
import torch

from lhotse_ext import ConfigError
from lhotse_ext.training.ranks import device_for, torchrun_variables
from lhotse_samplers.ranks import Rank
from tests.support import write_cuts
from tests.trainers import forking
from tests.training.toy import new_model, run, weights, wrong_bytes


@pytest.fixture(scope="module")
def start_ranks():
    with forking.rank_server("tests.training.toy", "torch._dynamo") as start:
        yield start


@pytest.fixture
def cuts(tmp_path):
    cuts = write_cuts(tmp_path / "audio", [0.1] * 16)
    for number, cut in enumerate(cuts):
        cut.supervisions[0].text = "Some words"[: 2 + number % 8]
    (tmp_path / "audio/clip1.wav").write_bytes(b"not audio")
    cuts.to_file(tmp_path / "cuts.jsonl")
    return cuts


@pytest.fixture
def launch(start_ranks, tmp_path):
    def start(environments, name, dropout, **settings):
        job = {"folder": str(tmp_path), "name": name, "dropout": dropout, "settings": settings}
        status = start_ranks("tests.training.toy:one_rank", job, environments, tmp_path / "output")
        assert status == 0, (tmp_path / "output").read_text()
        return [json.loads(line) for line in (tmp_path / name / "log.jsonl").read_text().splitlines()]

    return start


def test_three_ranks_resume_bit_for_bit_with_accumulation_and_bfloat16(launch, cuts, tmp_path):
    """With more than two ranks, the order in which their gradients are added shows in the last bits."""
    settings = {"max_cuts": 1, "gradient_accumulation_steps": 2, "precision": "bfloat16", "epochs": 2}
    settings["bad_cuts"] = "skip"
    whole = launch(forking.torchrun_variables(3), "whole", True, drop_last=True, **settings)
    assert sum(record["dropped"] for record in whole) > 0
    for max_steps in (2, None):
        parts = launch(forking.torchrun_variables(3), "parts", True, drop_last=True, max_steps=max_steps, **settings)
    assert parts == whole
    assert torch.equal(weights(tmp_path / "parts"), weights(tmp_path / "whole"))


def test_the_eight_tasks_of_srun_train_as_one(launch, cuts, tmp_path):
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_NODES": "1"}
    step["GLOO_SOCKET_IFNAME"] = forking.loopback_environment()["GLOO_SOCKET_IFNAME"]
    tasks = [{**step, "SLURM_PROCID": str(task), "SLURM_LOCALID": str(task)} for task in range(8)]
    together = launch(tasks, "eight", False, max_cuts=1, shuffle=False, gradient_accumulation_steps=2, bad_cuts="skip")
    alone = run(cuts, tmp_path / "alone", new_model(dropout=False), max_cuts=16, shuffle=False, bad_cuts="skip")
    assert [(record["cuts"], record["dropped"]) for record in together] == [(15, 1)] * 3
    assert [record["loss"] for record in together] == pytest.approx([record["loss"] for record in alone], rel=1e-4)


@pytest.mark.parametrize(("visible", "expected"), [(8, 5), (1, 0)])
def test_a_rank_takes_its_own_gpu_or_the_only_one_it_sees(monkeypatch, visible, expected):
    for name, value in {"is_available": True, "device_count": visible, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value: value)
    assert device_for(Rank(13, 16, 5), "auto") == torch.device("cuda", expected)


@pytest.mark.parametrize(
    ("nodes", "first"), [("gpu[07-09,12],spare", "gpu07"), ("a,b[1-2]", "a"), ("rack[1,3]-n[04-05]", "rack1-n04")]
)
def test_the_ranks_of_srun_meet_on_the_first_node(monkeypatch, nodes, first):
    for name in ("MASTER_ADDR", "SLURM_STEP_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NUM_NODES", "SLURM_NNODES"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        torchrun_variables(Rank(1, 2, 0), torch.device("cpu"))
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    assert torchrun_variables(Rank(1, 2, 0), torch.device("cpu"))["MASTER_ADDR"] == first


def test_ranks_that_lack_a_last_batch_count_no_cut_twice(launch, cuts, tmp_path):
    settings = {"shuffle": False, "epochs": 1, "validate": True, "bad_cuts": "skip"}
    together = launch(forking.torchrun_variables(3), "three", False, max_cuts=1, **settings)
    alone = run(cuts, tmp_path / "alone", new_model(dropout=False), max_cuts=3, word_errors=wrong_bytes, **settings)
    assert 0 < together[-1]["validation_wer"] < 1 and (tmp_path / "three/best.pt").exists()
    assert together == [pytest.approx(record, rel=1e-4) for record in alone]
