"""Orpheus sequences as a Parquet file that ``datasets.load_dataset`` opens, and back."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from lhotse.cut import Cut

from lhotse_ext.datasets.orpheus import OrpheusDataset
from lhotse_ext.errors import DataError
from lhotse_ext.exchange.outcome import Outcome
from lhotse_ext.extras import require
from lhotse_ext.files import replacing, user_path, writing_in
from lhotse_ext.store.fields import FORMAT, check_format
from lhotse_ext.text.tokens import TokenLayout

_METADATA = "lhotse_ext"
_ROWS_IN_A_GROUP = 1000


def export_orpheus(cuts: Iterable[Cut], dataset: OrpheusDataset, output: str | os.PathLike[str]) -> Outcome:
    """Write ``dataset``'s sequence for each cut as a row of ``id``, ``input_ids``, ``labels`` and ``attention_mask``.

    A cut that cannot be used is named and left out. The file's metadata holds the token layout, for ``decode``.

    :param output: a ``.parquet`` file, or a folder that gets ``train.parquet``.
    """
    arrow, parquet = (require(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    output = user_path(output)
    outcome = Outcome([output if output.suffix == ".parquet" else output / "train.parquet"])
    types = {"input_ids": arrow.int32(), "labels": arrow.int64(), "attention_mask": arrow.int8()}  # As datasets' own.
    schema = arrow.schema({"id": arrow.string()} | {name: arrow.list_(kind) for name, kind in types.items()})
    metadata = {"format": FORMAT, "layout": dataclasses.asdict(dataset.layout)}

    def rows() -> Iterator[dict[str, Any]]:
        for cut in cuts:
            with outcome.item(cut.id):
                ids, labels, _ = dataset.sequence(cut)
                metadata.setdefault("snac", cut.custom.get("snac_info", {}))
                yield {"id": cut.id, "input_ids": ids, "labels": labels, "attention_mask": [1] * len(ids)}
        outcome.require_any()

    with (
        writing_in(outcome.files[0].parent),
        replacing(outcome.files[0]) as scratch,
        parquet.ParquetWriter(scratch, schema, compression="zstd") as writer,
    ):
        remaining = rows()
        while group := list(islice(remaining, _ROWS_IN_A_GROUP)):
            writer.write_table(arrow.Table.from_pylist(group, schema))
        writer.add_key_value_metadata({_METADATA: json.dumps(metadata)})
    return outcome


class OrpheusFile:
    """A Parquet file with the column ``input_ids``, whoever wrote it. Iterating gives each row's id and ids.

    :ivar layout: the token layout, if the file names one.
    :ivar snac: the provenance of its codes, if it has any.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
        try:
            self._file = parquet.ParquetFile(path)
        except (OSError, ValueError) as error:
            raise DataError(f"{path} is not a Parquet file, or is damaged ({error}). Write it again.") from error
        if "input_ids" not in self._file.schema_arrow.names:
            raise DataError(f"{path} has no column input_ids. Give a file that `export orpheus` wrote.")
        metadata = json.loads((self._file.metadata.metadata or {}).get(_METADATA.encode(), "{}"))
        if metadata:
            check_format(metadata["format"], path)
        self.layout = TokenLayout(**metadata["layout"]) if metadata else None
        self.snac: dict[str, Any] = metadata.get("snac", {})

    def __iter__(self) -> Iterator[tuple[str, list[int]]]:
        columns = [name for name in ("id", "input_ids") if name in self._file.schema_arrow.names]
        rows = (row for group in self._file.iter_batches(64, columns=columns) for row in group.to_pylist())
        try:
            for number, row in enumerate(rows):
                yield str(row.get("id", f"{self._path.stem}-{number:06d}")), row["input_ids"]
        except (OSError, ValueError) as error:
            raise DataError(f"{self._path} is damaged ({error}). Write it again.") from error
