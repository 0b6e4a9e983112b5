"""The rows of a Parquet or Arrow file as samples, with their audio copied into tars and their codes stored."""

import posixpath
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any

from lhotse_ext.corpora.entries import Clip
from lhotse_ext.corpora.locating import as_posix
from lhotse_ext.corpora.metadata import flatten
from lhotse_ext.corpora.names import split_audio_suffix
from lhotse_ext.corpora.packed.arrow_files import ArrowFile
from lhotse_ext.corpora.packed.codes import looks_like_codes, store_codes
from lhotse_ext.corpora.packed.copies import BrokenShardError, Copies, is_whole_tar, write_tar
from lhotse_ext.corpora.packed.members import open_tar
from lhotse_ext.corpora.packed.roles import KEY_COLUMN
from lhotse_ext.corpora.packed.samples import Sample
from lhotse_ext.errors import DataError

#: So many rows share a tar. Lhotse scans a whole tar for each read, and a killed run repeats one at most.
ROWS_PER_TAR = 1000

_SUFFIXES = {b"RIFF": ".wav", b"fLaC": ".flac", b"OggS": ".ogg", b"FORM": ".aiff", b"ID3": ".mp3", b"\xff": ".mp3"}


def find_code_columns(file: ArrowFile) -> list[str]:
    """The columns of ready-made codes, going by the first rows."""
    rows = [row for row in islice(file.rows(), 100) if isinstance(row, dict)]
    return [name for name in file.columns if any(looks_like_codes(row.get(name)) for row in rows)]


def first_samples(file: ArrowFile, code_columns: Sequence[str]) -> list[Sample]:
    """Enough samples to give the columns their roles. Nothing is copied for them."""
    rows = islice(file.rows(), ROWS_PER_TAR)
    return [_sample(file, number, row, code_columns) for number, row in enumerate(rows, start=1)]


def copy_audio(file: ArrowFile, columns: Sequence[str], copies: Copies) -> None:
    """Copy the bytes of those of ``columns`` that hold audio, unless an earlier run has."""
    firsts = range(0, file.count_rows(), ROWS_PER_TAR)
    for column in (column for column in columns if column in file.audio_columns):
        folder = copies.folder_for(file.path)
        missing = [first for first in firsts if not is_whole_tar(_tar_path(folder, file, column, first))]
        contents, position = enumerate(file.audio(column), start=1), 0
        for first in missing:
            rows = islice(contents, first - position, first - position + ROWS_PER_TAR)
            members = ((f"{number}{_suffix_for(content)}", content) for number, content in rows if content)
            write_tar(_tar_path(folder, file, column, first), members)
            position = first + ROWS_PER_TAR


def read_samples(
    file: ArrowFile, columns: Sequence[str], code_columns: Sequence[str], copies: Copies
) -> Iterator[list[Sample]]:
    """The samples of a file that :func:`copy_audio` has been through, a tar's worth at a time.

    :param columns: the columns of audio or codes that are used.
    :raises BrokenShardError: the rest of the file is unreadable, or was when it was copied.
    """
    rows = file.rows()
    for first in count(0, ROWS_PER_TAR):
        batch = dict(enumerate(islice(rows, ROWS_PER_TAR), start=first + 1))
        if not batch:
            return
        samples = {number: _sample(file, number, row, code_columns) for number, row in batch.items()}
        for column in columns:
            if column in code_columns:
                texts = {str(number): row.get(column) for number, row in batch.items() if isinstance(row, dict)}
                clips = {int(key): _named(column, clip) for key, clip in store_codes(copies.output_dir, texts).items()}
            elif column in file.audio_columns:
                clips = _copied_clips(_tar_path(copies.folder_for(file.path), file, column, first), column)
            else:
                continue
            for number, clip in clips.items():
                samples[number].audio[column] = clip
        yield list(samples.values())


def _sample(file: ArrowFile, number: int, row: dict[str, Any] | ValueError, code_columns: Sequence[str]) -> Sample:
    """A row whose audio is known only by its paths so far."""
    place, unique_name = f"{file.path}, row {number}", f"{file.path.stem}-{number}"
    if isinstance(row, ValueError):
        return Sample(place, unique_name, unique_name, problem=str(row))
    values = {name: value for name, value in row.items() if name not in code_columns}
    if isinstance(values.get("json"), dict):  # The hub converts a WebDataset's KEY.json into such a column.
        values = values.pop("json") | values
    paths = {column: str(row.get(f"{column}.path") or "") for column in (*file.audio_columns, *code_columns)}
    file_name = posixpath.basename(as_posix(next(filter(None, paths.values()), unique_name)))
    name = str(values.pop(KEY_COLUMN, None) or split_audio_suffix(file_name)[0])
    return Sample(place, name, unique_name, flatten(values), dict(paths))


def _copied_clips(path: Path, column: str) -> dict[int, Clip | DataError]:
    """The clips in one of our tars, by the number of their row."""
    if not path.is_file():
        raise BrokenShardError("its audio could not be copied")
    with open_tar(path) as tar:
        if tar.damage:
            raise DataError(f"{path}, a copy of some audio, cannot be read: {tar.damage}. Delete it and run again.")
        label = f"the audio in {column!r}"
        return {int(member.name.partition(".")[0]): tar.clip(member, label) for member in tar.members}


def _named(column: str, clip: Clip | DataError) -> Clip | DataError:
    return DataError(f"the column {column!r} is unusable: {clip}") if isinstance(clip, DataError) else clip


def _tar_path(folder: Path, file: ArrowFile, column: str, first_row: int) -> Path:
    return folder / f"{file.columns.index(column)}-{first_row // ROWS_PER_TAR:05d}.tar"


def _suffix_for(content: bytes) -> str:
    """The usual suffix for a file that begins like this. Other tools go by it, and ours do not."""
    return next((suffix for start, suffix in _SUFFIXES.items() if content.startswith(start)), ".audio")
