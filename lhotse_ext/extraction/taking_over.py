"""Finding the arrays that cuts bring from another dataset, so that a new folder copies them and runs no model."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.cut.data import DataCut

from lhotse_ext.errors import DataError
from lhotse_ext.extraction.job import Job
from lhotse_ext.extractors import ModelExtractor
from lhotse_ext.faults.fields import load_usable
from lhotse_ext.faults.models import difference
from lhotse_ext.store.fields import arrays_of
from lhotse_ext.store.freshness import PresentAudio
from lhotse_ext.store.manifests import UNREADABLE
from lhotse_ext.store.provenance import Provenance


def carried_arrays(cut: Cut, job: Job, fields: Collection[str]) -> tuple[dict[str, np.ndarray], str | None]:
    """The arrays that a cut carries, under any name, and that computing ``fields`` anew would give again.

    :return: the arrays by field, and the digest of the cut's samples if there are any.
    """
    if not isinstance(cut, DataCut) or not (arrays := arrays_of(cut)):
        return {}, None
    audio, carried, digest = PresentAudio(cut), {}, None
    for field in fields:
        wanted = Provenance(job.wanted[field])
        for name, array in arrays.items():
            made_by = Provenance.of(cut, name)
            is_own = str(array.storage_path).startswith(f"{job.folder / 'shards'}")  # The folder finds those itself.
            if field in carried or is_own or made_by.differences(wanted) or difference(made_by, wanted):
                continue
            if proof := audio.digest_if_it_made(array) or audio.digest_if_offline(name):
                with suppress(DataError, OSError):  # An array that is lost or damaged is computed again.
                    if (values := load_usable(cut, name)).shape == tuple(array.shape):
                        carried[field], digest = values, proof
    return carried, digest


def continuing_carried(model: ModelExtractor, parts: Iterable[CutSet]) -> ModelExtractor:
    """``model`` in the precision that its default had on the device where the first cuts got their arrays."""
    parts = [cuts for cuts in parts if not isinstance(cuts.data, Iterator)]  # Looking would use one up.
    with suppress(*UNREADABLE):  # Listing the cuts will report it.
        for cut in (cut for cuts in parts for cut in islice(cuts, 1) if isinstance(cut, DataCut)):
            for stored in (Provenance.of(cut, name) for name in arrays_of(cut)):
                if stored.model == model.config.model and stored.precision in ("float16", "float32"):
                    return model.continuing(stored)
    return model
