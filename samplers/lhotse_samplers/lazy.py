"""All that this package knows about the insides of Lhotse's lazy CutSets, in 1.x and in 2.x."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.lazy import (
    LazyInfiniteApproximateMultiplexer,
    LazyIteratorChain,
    LazyManifestIterator,
    LazyRepeater,
    LazyShuffler,
)

from lhotse_samplers.hashing import derive_key

# The attributes in which a lazy node keeps its inputs, and those in which it counts its passes.
_INPUT = ("cuts", "iterator", "source", "mix_in_cuts")
_INPUTS = ("iterators", "sources")
_PASS_COUNTERS = ("epoch", "num_iters", "num_times_iterated")


def is_jsonl_file(path: Path) -> bool:
    return path.name.endswith((".jsonl", ".jsonl.gz")) and path.is_file()


def indexable_parts(node: Any) -> list[Path | Sequence[Cut]] | None:
    """Return the manifest files and lists of cuts that make up a CutSet, or None if it must be streamed."""
    if isinstance(node, CutSet):
        return indexable_parts(node.data)
    if isinstance(node, (list, tuple, dict)):
        return [list(node.values()) if isinstance(node, dict) else node]
    if type(node) is LazyManifestIterator or _is_plain_indexed_manifest(node):
        path = Path(str(node.path))
        return [path] if is_jsonl_file(path) else None
    if type(node) is not LazyIteratorChain:
        return None
    parts: list[Path | Sequence[Cut]] = []
    for child in _children(node):
        if (child_parts := indexable_parts(child)) is None:
            return None
        parts += child_parts
    if node.shuffle_iters:  # Lhotse reorders such a chain in place, differently in each process.
        parts.sort(key=lambda part: str(part) if isinstance(part, Path) else "")
    return parts or [[]]


def replayable(node: Any, key: int, epoch: int) -> Iterable[Cut]:
    """Return a copy of a lazy CutSet whose order depends on ``key`` and ``epoch`` alone.

    Lhotse's nodes count how often they were read and draw from shared generators. Left to that, ranks
    would disagree about the stream and a new process could not replay it.
    """
    if not _is_node(node):
        return node
    twin = object.__new__(type(node))
    fields = vars(twin)
    fields.update(vars(node))
    for name in fields.keys() & _INPUT:
        fields[name] = replayable(fields[name], derive_key(key, name == "mix_in_cuts"), epoch)
    for name in fields.keys() & _INPUTS:
        children = fields[name]
        if fields.get("shuffle_iters"):  # Any earlier look at the CutSet has reordered them in place.
            children = sorted(children, key=lambda child: str(getattr(child, "path", "")))
        fields[name] = [replayable(child, derive_key(key, i), epoch) for i, child in enumerate(children)]
    for name in fields.keys() & _PASS_COUNTERS:
        fields[name] = epoch
    if isinstance(node, LazyShuffler):
        fields["rng"] = random.Random(key)
        if "_buffer" in fields:
            fields["_buffer"] = type(fields["_buffer"])()
    elif isinstance(fields.get("seed"), random.Random):
        fields["seed"] = random.Random(key)
    elif fields.get("seed", 0) is None:
        fields["seed"] = key % (1 << 31)
    return twin


def repeats_ids(node: Any) -> bool:
    """Whether a lazy CutSet was built to give the same ids again and again."""
    return any(
        isinstance(each, LazyInfiniteApproximateMultiplexer) or (isinstance(each, LazyRepeater) and each.preserve_id)
        for each in _nodes(node)
    )


def splits_itself(node: Any) -> bool:
    """Whether a lazy CutSet gives each rank only a share of its cuts."""
    return any(vars(each).get("split_for_dataloading") for each in _nodes(node))


def process_seed(node: Any) -> str | None:
    """Return a seed that each process resolves for itself, ``"trng"`` or ``"randomized"``, if the CutSet has one."""
    seeds = (vars(each).get("seed") for each in _nodes(node))
    return next((seed for seed in seeds if isinstance(seed, str)), None)


def _nodes(node: Any) -> Iterator[Any]:
    if _is_node(node):
        yield node
        for child in _children(node):
            yield from _nodes(child)


def _is_node(node: Any) -> bool:
    return type(node).__module__.startswith("lhotse.") and isinstance(node, Iterable)


def _children(node: Any) -> Iterator[Any]:
    for name, value in vars(node).items():
        if name in _INPUTS:
            yield from value
        elif name in _INPUT:
            yield value


def _is_plain_indexed_manifest(node: Any) -> bool:
    """Lhotse 2 opens a manifest this way when its own index lies beside it."""
    return (
        type(node).__name__ == "LazyIndexedManifestIterator"
        and not node.shuffle
        and not node.skip_decode_errors
        and getattr(node._decode, "__name__", None) == "deserialize_item"
    )
