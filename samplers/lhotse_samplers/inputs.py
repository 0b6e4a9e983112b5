"""Choosing between the index and the stream for what the user passed."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

from lhotse import CutSet, load_manifest

from lhotse_samplers.cut_index import CutIndex
from lhotse_samplers.indexed import IndexedInput
from lhotse_samplers.lazy import indexable_parts, is_jsonl_file
from lhotse_samplers.streamed import StreamedInput

Cuts: TypeAlias = CutSet | str | os.PathLike
SamplerInput = IndexedInput | StreamedInput


def open_input(*sides: Cuts) -> SamplerInput:
    """Index the cuts if every side allows it, else stream them."""
    cut_sets = [_as_cut_set(side) for side in sides]
    indexable = [parts for cuts in cut_sets if (parts := indexable_parts(cuts)) is not None]
    if len(indexable) < len(cut_sets):
        return StreamedInput(cut_sets)
    return IndexedInput([CutIndex(parts) for parts in indexable])


def _as_cut_set(cuts: Cuts) -> CutSet:
    if isinstance(cuts, CutSet):
        return cuts
    if not isinstance(cuts, (str, os.PathLike)):
        raise TypeError(
            f"Expected a CutSet or the path of a cut manifest, got {type(cuts).__name__}. "
            "CutSet.from_cuts() makes one from any cuts."
        )
    path = Path(cuts)
    if not path.is_file():
        raise FileNotFoundError(f"There is no cut manifest at {path}. Pass a file such as cuts.jsonl.gz.")
    if is_jsonl_file(path):
        return CutSet.from_jsonl_lazy(path)
    try:
        return load_manifest(path, CutSet)
    except Exception as error:  # Lhotse lets through whatever its parsers raise
        raise ValueError(f"{path} is not a cut manifest ({error}). Pass a file such as cuts.jsonl.gz.") from error
