"""Starting real ranks cheaply: one process imports the frameworks, and forks the ranks of every job.

It reads one job a line, and answers with the ranks' exit status.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

HOST = "127.0.0.1"
ROOT = Path(__file__).parents[2]
TIMEOUT = 300


def loopback_environment():
    """Keeps gloo on this machine, and names a port that is free."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"MASTER_ADDR": HOST, "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1"}


def torchrun_variables(world_size):
    """What torchrun tells each rank."""
    shared = {**loopback_environment(), "WORLD_SIZE": str(world_size), "LOCAL_WORLD_SIZE": str(world_size)}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world_size)]


@contextmanager
def rank_server(*modules):
    """Gives ``start("module:function", argument, environments, log)``, which returns the job's exit status."""
    command = [sys.executable, "-m", __name__, *modules]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=environment, **pipes) as server:

        def start(function, argument, environments, log):
            print(json.dumps([function, argument, environments, str(log)]), file=server.stdin, flush=True)
            return int(server.stdout.readline())

        yield start


def _fork(function, *arguments):
    if pid := os.fork():
        return pid
    status = 1
    try:
        status = function(*arguments) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _rank(function, argument, environment):
    os.environ.update(environment)
    module, name = function.split(":")
    getattr(importlib.import_module(module), name)(argument)


def _job(function, argument, environments, log):
    os.setsid()
    signal.alarm(TIMEOUT)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    ranks = [_fork(_rank, function, argument, environment) for environment in environments]
    return int(any(os.wait()[1] for _ in ranks))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()  # The ranks' garbage collector would otherwise copy the memory of all those modules.
    for line in sys.stdin:
        job = _fork(_job, *json.loads(line))
        status = os.waitstatus_to_exitcode(os.waitpid(job, 0)[1])
        with suppress(ProcessLookupError):
            os.killpg(job, signal.SIGKILL)  # Whatever is left of this job's own process group.
        print(status, flush=True)
