"""The rank under each launcher, from the variables that it sets."""

import os
import pickle
import subprocess
import sys

import pytest
import torch.distributed as dist

from lhotse_samplers import SingleCutSampler
from lhotse_samplers.ranks import Rank, find_rank
from tests.samplers.kit import make_cuts, run

JOB = "SLURM_JOB_ID=9 SLURM_NTASKS=8"
FIRST_TASK = f"{JOB} SLURM_PROCID=0 SLURM_LOCALID=0"
SRUN = f"{JOB} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"


@pytest.fixture
def launch(monkeypatch):
    return lambda text: monkeypatch.setattr("os.environ", dict(pair.split("=") for pair in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param("", Rank(), id="alone"),
        pytest.param("RANK=-1 WORLD_SIZE= LOCAL_RANK=-1", Rank(), id="marked as not distributed"),
        pytest.param("RANK=16", Rank(), id="a stray RANK"),
        pytest.param("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1", Rank(5, 8, 1), id="torchrun"),
        pytest.param(f"{SRUN} RANK=23 WORLD_SIZE=32 LOCAL_RANK=3", Rank(23, 32, 3), id="torchrun under srun"),
        pytest.param(SRUN, Rank(5, 8, 1), id="srun"),
        pytest.param(f"{SRUN} WORLD_SIZE=8", Rank(5, 8, 1), id="srun with an exported WORLD_SIZE"),
        pytest.param(f"{SRUN} SLURM_PTY_PORT=4000", Rank(5, 8, 1), id="srun from an interactive shell"),
        pytest.param(FIRST_TASK, Rank(), id="batch script"),
        pytest.param(f"{FIRST_TASK} SLURM_STEP_ID=-5", Rank(), id="batch script of Slurm 26.05"),
        pytest.param(f"{FIRST_TASK} SLURM_STEP_ID=4294967290", Rank(), id="salloc's shell"),
        pytest.param(f"{FIRST_TASK} SLURM_STEP_ID=0 SLURM_PTY_PORT=4000", Rank(), id="srun --pty"),
        pytest.param("WORLD_SIZE=4 NODE_RANK=0 LOCAL_RANK=3", Rank(3, 4, 3), id="Lightning's child"),
        pytest.param("WORLD_SIZE=8 NODE_RANK=1 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4", Rank(7, 8, 3), id="second machine"),
    ],
)
def test_launchers(launch, variables, expected):
    launch(variables)
    assert find_rank() == expected


@pytest.mark.parametrize("variables", ["WORLD_SIZE=4", "WORLD_SIZE=8 NODE_RANK=1 LOCAL_RANK=3", f"{SRUN} WORLD_SIZE=4"])
def test_a_rank_in_doubt_is_refused_unless_it_is_given(launch, variables):
    launch(variables)
    with pytest.raises(ValueError, match="RANK is not set"):
        find_rank()
    assert find_rank(1, 2).rank == 1
    assert find_rank(world_size=1).rank == 0


def test_what_is_not_given_is_looked_up(launch):
    launch(SRUN)
    assert find_rank(rank=2) == Rank(2, 8, 1)
    launch("RANK=2")
    assert find_rank(world_size=3) == Rank(2, 3)


@pytest.mark.parametrize(
    ("variables", "message"), [("RANK=x WORLD_SIZE=2", "RANK must be a whole"), ("RANK=2 WORLD_SIZE=2", "count from 0")]
)
def test_wrong_variables_are_named(launch, variables, message):
    launch(variables)
    with pytest.raises(ValueError, match=message):
        find_rank()


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_only_a_task_on_a_terminal_is_an_interactive_shell(launch):
    def world_size_under(task_pid):
        launch(f"{FIRST_TASK} SLURM_STEP_ID=1 SLURM_PTY_PORT=4000 SLURM_TASK_PID={task_pid}")
        return find_rank().world_size

    keyboard, terminal = os.openpty()
    with subprocess.Popen(["cat"], stdin=terminal) as shell, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as script:
        try:
            assert [world_size_under(pid) for pid in (shell.pid, script.pid, os.getpid())] == [1, 8, 8]
        finally:
            shell.kill()
            os.close(keyboard)
            os.close(terminal)


def test_a_process_group_outranks_the_variables(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert find_rank() == Rank()
        assert find_rank(use_group=False) == Rank(3, 4)
    finally:
        dist.destroy_process_group()


def four_batches(**options):
    return SingleCutSampler(make_cuts([1] * 4), max_cuts=1, **options)


def test_a_sampler_that_was_built_before_the_processes_finds_its_rank(launch):
    launch("")
    sampler = four_batches()
    assert len(sampler) == 4
    sampler.load_state_dict(sampler.state_dict())
    spawned = pickle.loads(pickle.dumps(sampler))
    launch("RANK=1 WORLD_SIZE=2")
    assert run(sampler) == run(spawned) == [["c1"], ["c3"]]


def test_a_rank_that_was_found_is_kept_in_a_worker_without_the_launchers_variables(launch):
    launch("")
    sampler = four_batches()
    launch(SRUN)
    pickled = pickle.dumps(sampler)
    launch("")
    assert (pickle.loads(pickled).rank, sampler.rank, sampler.world_size) == (5, 5, 8)


def test_a_sampler_in_doubt_is_refused_only_when_it_is_read_unbound(launch):
    launch("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=1")
    sampler = four_batches()
    sampler.set_epoch(1)
    with pytest.raises(ValueError, match="RANK is not set"):
        run(sampler)
    sampler._bind_ranks(3, 4)
    assert run(sampler) == [["c3"]]


def test_a_given_rank_is_kept_as_tensor_parallelism_needs(launch):
    launch("RANK=3 WORLD_SIZE=4")
    grouped, alone = four_batches(rank=1, world_size=2), four_batches(world_size=1)
    for sampler in (grouped, alone):
        sampler._bind_ranks(3, 4)
    assert run(grouped) == [["c1"], ["c3"]]
    assert len(run(alone)) == 4


def test_binding_keeps_a_loaded_position(launch):
    launch("")
    sampler, resumed = four_batches(), four_batches()
    run(sampler, 2)
    resumed.load_state_dict(sampler.state_dict())
    resumed._bind_ranks(1, 2)
    assert run(resumed) == [["c3"]]
