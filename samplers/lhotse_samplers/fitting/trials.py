"""Running the user's step on every rank at once, so that running out of memory on one of them hangs none.

A rank that fails never joins the step's next collective, in which the others would wait for ever. So during a trial,
the ranks first meet in the process group's store, and either all of them enter the collective or all leave the step.
"""

from __future__ import annotations

import gc
import json
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from lhotse_samplers.ranks import find_rank, has_process_group

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED", re.IGNORECASE)
_BETWEEN_TWO = ("send", "recv_", "recv_any_source_")
_calls = count()


class Trials:
    """Every rank must call the same methods in the same order."""

    def __init__(self, step: Callable[[Any], object]) -> None:
        self._step, self._place = step, find_rank()
        self._store: Any = None
        self._rounds = count()
        self.count = 0
        if self._place.world_size == 1:
            return
        if not has_process_group():
            raise ValueError(
                f"This process is one of {self._place.world_size} ranks, which must agree on the limit. "
                "Call torch.distributed.init_process_group() before fit_to_memory()."
            )
        prefix = f"lhotse_samplers/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/fit/{next(_calls)}"
        self._store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's ``value``. That takes no memory on the device."""
        if self._store is None:
            return [value]
        number = next(self._rounds)
        self._store.set(f"{number}/{self._place.rank}", json.dumps(value))
        values = [json.loads(self._store.get(f"{number}/{rank}")) for rank in range(self._place.world_size)]
        # Rank 0 may hold the store, so it must not end with an error while others are still reading.
        if self._store.add(f"{number}/read", 1) == self._place.world_size:
            self._store.set(f"{number}/done", "")
        if self._place.rank == 0:
            self._store.wait([f"{number}/done"])
        return values

    def fits(self, batch: Callable[[], Any]) -> bool:
        """Whether every rank has the memory for a step on its ``batch()``. Any other error ends all ranks."""
        self.count += 1
        gate = None if self._store is None else _Gate(dist.PrefixStore(f"trial {self.count}", self._store))
        try:
            with gate or nullcontext():
                self._step(batch())
            outcome = "fits"
        except Exception as error:
            if gate:
                gate.close()
            if not (_is_out_of_memory(error) or (gate and gate.has_stopped_us)):
                self.gather(f"failed on rank {self._place.rank}: {error!r}")
                raise
            outcome = "does not fit"
        outcomes = self.gather(outcome)
        if failure := next((each for each in outcomes if each.startswith("failed")), None):
            raise RuntimeError(f"The step {failure}.")
        if "does not fit" not in outcomes:
            return True
        gc.collect()
        torch.cuda.empty_cache()
        _forget_the_step()
        return False


class _Gate(TorchDispatchMode):
    """Sees every operation of torch, and lets a collective begin only once all of its ranks have come to it."""

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._passed: Counter[str] = Counter()
        self.has_stopped_us = False

    def close(self) -> None:
        """Tell the ranks that wait that this one will not come."""
        self._store.add("closed", 1)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace == "c10d" and function.overloadpacket.__name__ not in _BETWEEN_TWO:
            self._meet(dist.ProcessGroup.unbox(next(each for each in args if isinstance(each, torch.ScriptObject))))
        return function(*args, **kwargs or {})

    def _meet(self, group: Any) -> None:
        self._passed[group.group_name] += 1
        key, store = f"{group.group_name}/{self._passed[group.group_name]}", self._store
        store.add(f"{key}/ranks", 1)
        deadline = time.monotonic() + store.timeout.total_seconds()
        while not (all_came := store.add(f"{key}/ranks", 0) >= group.size()) and not store.add("closed", 0):
            if time.monotonic() > deadline:
                raise TimeoutError("Not every rank has come to a collective of the step. All must make the same calls.")
            time.sleep(0.002)
        # The first rank to decide does so for all.
        if store.compare_set(key, "", "go" if all_came else "stop") == b"stop":
            self.has_stopped_us = True
            raise RuntimeError("Another rank has left the step.")


def _forget_the_step() -> None:
    """After half a step, ``DistributedDataParallel`` refuses the next. All ranks must reset theirs, used or not."""
    for each in gc.get_objects() if has_process_group() else ():
        if issubclass(type(each), DistributedDataParallel):
            each.reducer._reset_state()
            each.require_forward_param_sync = True


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


@contextmanager
def same_random_numbers_after() -> Iterator[None]:
    """A run then trains alike whether it has searched for its limit or was given it."""
    states = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
