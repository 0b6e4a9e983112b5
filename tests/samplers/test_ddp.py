"""Two torchrun agents on this machine, as two nodes would run."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch

from lhotse_samplers import SingleCutSampler
from tests.samplers.kit import flat, ids, random_cuts

HOST = "127.0.0.1"
SAVED_AT, KILLED_AT = 10, 12


@contextlib.contextmanager
def agents(ranks_per_node, manifest, folder, *arguments):
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=0"]
    address = [f"--master-addr={HOST}", f"--local-addr={HOST}", f"--master-port={port}"]
    job = [Path(__file__).with_name("ddp_training.py"), manifest, folder, *arguments]
    processes = [
        subprocess.Popen(
            [*torchrun, *address, f"--node-rank={node}", f"--nproc-per-node={ranks}", *job], env=environment
        )
        for node, ranks in enumerate(ranks_per_node)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def train(ranks_per_node, manifest, folder):
    with agents(ranks_per_node, manifest, folder) as processes:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    return torch.load(folder / "final.pt", weights_only=True)


def train_once_then_kill(manifest, steady, folder):
    with agents([1, 1], manifest, steady, folder, str(KILLED_AT)) as processes:
        deadline = time.monotonic() + 300
        while len(paused := list(folder.glob("paused-*"))) < 2:
            assert [process.poll() for process in processes] == [None, None]
            assert time.monotonic() < deadline
            time.sleep(0.1)
        for process in processes:
            process.kill()
        for marker in paused:
            rank = int(marker.name.removeprefix("paused-"))
            # torchrun gives each rank a process group, which also holds its loader's worker.
            (os.killpg if os.getpgid(rank) == rank else os.kill)(rank, signal.SIGKILL)


def seen(folder):
    return [json.loads(line) for log in folder.glob("seen-*") for line in log.read_text().splitlines()]


def test_killed_and_resumed_on_two_ranks_and_on_three(tmp_path):
    cuts, manifest = random_cuts(250), tmp_path / "cuts.jsonl.gz"
    cuts.to_file(manifest)
    steady, killed, two, three = (tmp_path / name for name in ("steady", "killed", "two", "three"))
    for folder in (steady, killed, two, three):
        folder.mkdir()
    train_once_then_kill(manifest, steady, killed)
    assert len(SingleCutSampler(cuts, max_duration=30, shuffle=True, world_size=2, rank=0)) > KILLED_AT + 3
    assert torch.load(killed / "checkpoint.pt", weights_only=True)["step"] == SAVED_AT
    for folder in (two, three):
        shutil.copy(killed / "checkpoint.pt", folder)

    resumed, expected = train([1, 1], manifest, two), torch.load(steady / "final.pt", weights_only=True)
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    assert min(batch["step"] for batch in seen(two)) == SAVED_AT + 1

    train([2, 1], manifest, three)
    assert len(list(three.glob("seen-*"))) == 3
    batches = [batch for batch in seen(killed) if batch["step"] <= SAVED_AT] + seen(three)
    for epoch in (0, 1):
        assert sorted(flat([batch["ids"] for batch in batches if batch["epoch"] == epoch])) == sorted(ids(cuts))
