"""The logic of ``make gpu-check``, on the CPU at a tiny size."""

import os
import socket
import sys
import time
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import checks, timing
from benchmarks.gpu.trial import RELEASED, Sizes, Trial
from lhotse_ext.models.snac.untrained import ARCHITECTURES
from lhotse_ext.models.whisper import batched

CPU = torch.device("cpu")
TINY = Sizes(
    whisper=RELEASED.whisper | {"n_audio_state": 16, "n_audio_head": 1, "n_audio_layer": 2},
    snac={24000: ARCHITECTURES[24000] | {"encoder_dim": 4, "decoder_dim": 16}},
    mimi={"num_filters": 4, "num_hidden_layers": 1, "num_quantizers": 8, "codebook_size": 64},
    clip_seconds=(0.2, 0.6),
    batch_clips=3,
    timing_seconds=0,
    files=4,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc")


@pytest.fixture(autouse=True)
def batches_as_on_a_gpu(monkeypatch):
    """Whisper's torch path then makes batches, and the kernels stay out of it."""
    construct = batched.BatchedEncoder.__init__

    def with_batches(self, *arguments):
        construct(self, *arguments)
        self.batch_frames = batched._GPU_BATCH_FRAMES

    monkeypatch.setattr(batched.BatchedEncoder, "__init__", with_batches)
    monkeypatch.setattr("lhotse_ext.models.whisper.fused.supported", lambda: False)


def test_every_step_runs_and_passes_without_a_network(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It reached for the network."))
    assert command.run(CPU, TINY, seconds=3600) == []
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    assert len(rows) == 2 + 14 + bool(find_spec("silero_vad")) + 9
    for expected in ("Whisper `thin`", "memory ran out", "4 FLAC files", "4 Opus files", "GPU busy: unknown"):
        assert any(expected in row for row in rows), expected


def test_a_fault_in_the_batches_mask_fails_the_check(tmp_path, monkeypatch):
    trial = Trial(CPU, TINY._replace(clip_seconds=(0.2, 6)), tmp_path, seconds=3600)
    stack = batched._stack
    monkeypatch.setattr(batched, "_stack", lambda rows, filler: stack(rows, 0))  # The filler is attended to.
    (row,) = trial.rows({"thin": partial(checks._whisper, trial, "thin", ["float32"])})
    assert "FAILED" in row[1] and trial.problems[0].startswith("Failed: thin, float32: relative error")


def test_a_step_that_raises_or_comes_too_late_is_reported_and_stops_no_other(tmp_path):
    trial = Trial(CPU, TINY, tmp_path, seconds=3600)

    def slow(name):
        trial._last_start = 0
        return [name]

    assert list(trial.rows({"broken": lambda name: [1 / 0], "slow": slow, "late": list})) == ["slow"]
    assert "ZeroDivisionError" in trial.problems[0] and trial.problems[1:] == ["Left out for lack of time: late"]


@pytest.mark.parametrize(("answer", "busy"), [("87", "87%"), ("[N/A]", "unknown")])
def test_the_busy_share_is_the_drivers_reading(tmp_path, monkeypatch, answer, busy):
    program = tmp_path / "nvidia-smi"
    program.write_text(f'#!/bin/sh\necho "$1" > "$0.asked"; echo "{answer}"\n')
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(timing, "_gpu_id", lambda device: "GPU-1234")

    def work():
        give_up = time.monotonic() + 60
        while not program.with_suffix(".asked").exists() and time.monotonic() < give_up:
            time.sleep(0.05)
        return 1.0

    assert timing.timed(CPU, work).busy == busy
    assert program.with_suffix(".asked").read_text() == "--id=GPU-1234\n"


def test_asking_for_a_gpu_that_is_not_there_is_an_error(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cuda:99"])
    with pytest.raises(SystemExit, match="'cuda:99' was asked for"):
        command.main()
