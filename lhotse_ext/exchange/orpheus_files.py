"""Parquet files of token sequences, which record their token layout and their codec."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lhotse_ext.errors import DataError
from lhotse_ext.extras import require
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import TokenLayout

#: Format 1 was for SNAC alone, and had no columns for text, speaker and duration.
FORMAT = 2

_METADATA_KEY = "lhotse_ext"
_GROUP_BYTES = 16 << 20
# These sizes in bytes are upper bounds: what an id, a row, a group of rows and the rest of the footer add to a file.
_ID_BYTES, _ROW_BYTES, _GROUP_OVERHEAD, _FOOTER_BYTES = 18, 64, 1024, 3072


class OrpheusWriter:
    """Writes rows into as many files as their size limit makes necessary.

    :param first: the first row. A row is a dict of every column but ``attention_mask``.
    :param rest: the other rows.
    """

    def __init__(self, first: dict[str, Any], rest: Iterator[dict[str, Any]], layout: TokenLayout, codec: Provenance):
        self._arrow = arrow = require("pyarrow", "parquet", "Writing Parquet")
        self._parquet = require("pyarrow.parquet", "parquet", "Writing Parquet")
        self._next: dict[str, Any] | None = first
        self._rest = rest
        self._metadata = json.dumps({"format": FORMAT, "layout": dataclasses.asdict(layout), "codec": codec.to_dict()})
        self._schema = arrow.schema(
            {
                "id": arrow.string(),
                # These three have the types that `datasets` gives them.
                "input_ids": arrow.list_(arrow.int32()),
                "labels": arrow.list_(arrow.int64()),
                "attention_mask": arrow.list_(arrow.int8()),
                "text": arrow.string(),
                "speaker": arrow.string(),
                "duration": arrow.float64(),
            }
        )

    @property
    def has_rows(self) -> bool:
        """Whether any row is still to be written."""
        return self._next is not None

    def write_file(self, path: Path, max_bytes: float) -> None:
        """Write the next rows, as many as fit into ``max_bytes`` and at least one."""
        room = max_bytes - _FOOTER_BYTES - len(self._metadata)
        # Python opens the file because pyarrow refuses a name that is not UTF-8.
        with (
            path.open("wb") as file,
            self._parquet.ParquetWriter(file, self._schema, compression="zstd", write_statistics=False) as writer,
        ):
            group = self._take(room - _GROUP_OVERHEAD, at_least_one=True)
            while group:
                writer.write_table(self._arrow.Table.from_pylist(group, self._schema))
                room -= _GROUP_OVERHEAD
                # A group's compressed size is known only once it is written, so the groups shrink towards the limit.
                group = self._take(room - _GROUP_OVERHEAD - file.tell(), at_least_one=False)
            writer.add_key_value_metadata({_METADATA_KEY: self._metadata})

    def _take(self, room: float, at_least_one: bool) -> list[dict[str, Any]]:
        """The next rows that are sure to fit into ``room`` bytes."""
        group: list[dict[str, Any]] = []
        size = 0
        while (row := self._next) is not None and size < _GROUP_BYTES:
            texts = "".join(row[column] or "" for column in ("id", "text", "speaker"))
            size += _ROW_BYTES + _ID_BYTES * len(row["input_ids"]) + len(texts.encode())
            if size > room and (group or not at_least_one):
                break
            group.append(row | {"attention_mask": [1] * len(row["input_ids"])})
            self._next = next(self._rest, None)
        return group


class OrpheusFile:
    """A Parquet file with the column ``input_ids``, whoever wrote it.

    :ivar format: the version of our format, or None for another tool's file.
    :ivar layout: the token layout, if the file records one.
    :ivar codec: the provenance of its codes. It is empty if the file records none.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as file:
            self.columns: list[str] = file.schema_arrow.names
            self.num_rows: int = file.metadata.num_rows
            recorded = (file.metadata.metadata or {}).get(_METADATA_KEY.encode())
        if "input_ids" not in self.columns:
            raise DataError(f"{path} has no column input_ids. Give a file that `export orpheus` wrote.")
        self.format: int | None = None
        self.layout: TokenLayout | None = None
        self.codec = Provenance()
        if recorded:
            self._read_metadata(recorded)

    def rows(self, *columns: str) -> Iterator[dict[str, Any]]:
        """Each row's values in those of ``columns`` that the file has."""
        with self._open() as file:
            for group in file.iter_batches(64, columns=[name for name in columns if name in self.columns]):
                yield from group.to_pylist()

    def _read_metadata(self, recorded: bytes) -> None:
        try:
            metadata = json.loads(recorded)
            self.format = metadata["format"]
            if self.format in (1, FORMAT):
                self.layout = TokenLayout(**metadata["layout"])
                self.codec = Provenance(dict(metadata["snac" if self.format == 1 else "codec"]))
        except (ValueError, KeyError, TypeError) as error:
            raise DataError(f"{self.path} has damaged metadata ({error!r}). Export it again.") from error
        if self.layout is None:
            raise DataError(
                f"{self.path} has format {self.format!r}, and this release reads up to {FORMAT}. Upgrade lhotse-ext."
            )

    @contextmanager
    def _open(self) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
        try:
            with self.path.open("rb") as file:
                yield parquet.ParquetFile(file)
        except (OSError, ValueError) as error:
            raise DataError(f"{self.path} is not a Parquet file, or is damaged ({error}). Write it again.") from error
