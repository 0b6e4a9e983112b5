"""Corpora that a table describes, and how to tell that table from the other files in a folder."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from lhotse_ext.corpora.entries import Entry
from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.names import is_paperwork, list_names, split_named
from lhotse_ext.corpora.reader import Context, Reader
from lhotse_ext.corpora.splits import part_for
from lhotse_ext.corpora.tables.reading import read_table

#: Tables that hold a whole corpus, whatever lies beside them.
MAIN_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.txt", "metadata.json")

_TABLE = re.compile(r"(.+)\.(csv|tsv|psv|jsonl|ndjson|json|txt|list)(\.gz)?", re.IGNORECASE)
#: Common Voice's other lists, which overlap its splits or are not for training.
_COMMON_VOICE = re.compile(r"((un|in)?validated(_sentences)?|other|reported|clip_durations)\.tsv")

_log = logging.getLogger(__name__)


class AnyTable(Reader):
    """The only table in a folder, or any file that the user gave and that no other layout knows."""

    layout = "a delimited or JSON table of audio files and texts"
    options = ("columns", "audio_dir", "encoding", "delimiter", "header", "quoting", "split_by_folder")

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        tables = tables_in(folder)
        return _by_split(tables) or [cls(path) for path in likely_tables(folder) or tables]

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        return [cls(path)] if cls is AnyTable else []

    def entries(self, context: Context) -> Iterator[Entry]:
        return read_table(self.path, context, self.part)


class MainTable(AnyTable):
    """A table whose name says that it is the corpus."""

    layout = "metadata.csv or metadata.jsonl, as in LJSpeech and Hugging Face audio folders"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        by_name = {path.name.lower(): path for path in folder.files}
        has_shards = any(name.endswith(".tar") for name in by_name)
        if "metadata.json" in by_name and has_shards and not folder.holds_audio():
            del by_name["metadata.json"]  # Beside tar shards, this file describes the dataset and lists no clips.
        return [cls(by_name[name]) for name in MAIN_TABLES if name in by_name][:1]


class SplitTables(AnyTable):
    """A table for each split."""

    layout = "tables named after splits, such as train.tsv, as in Common Voice and NeMo"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return _by_split(likely_tables(folder))


def tables_in(folder: Folder) -> list[Path]:
    """The files that could be a corpus's table."""
    return [path for path in folder.files if _TABLE.fullmatch(path.name) and not is_paperwork(path.name)]


def likely_tables(folder: Folder) -> list[Path]:
    """The tables but for ``.txt`` and ``.json`` files, which beside anything else are more likely notes."""
    return [path for path in tables_in(folder) if not path.name.lower().endswith((".txt", ".json"))]


def warn_of_unread(tables: list[Path], instead: str) -> None:
    """Say which tables are passed over, if any are."""
    if tables:
        _log.warning(
            f"{tables[0].parent}: reading {instead}, not {list_names(tables)}. "
            "To read another table, give it as CORPUS."
        )


def _by_split(tables: list[Path]) -> list[Reader]:
    splits = {path: split for path in tables if (split := split_named(path.name))}
    splits = splits or {path: "" for path in tables if path.name == "validated.tsv"}
    if splits:
        others = [path for path in tables if path not in splits and not _COMMON_VOICE.fullmatch(path.name)]
        warn_of_unread(others, list_names(list(splits)))
    # Tables of one split, such as test_clean.csv and test_other.csv, are told apart by their whole names.
    uses = Counter(splits.values())
    return [
        AnyTable(path, split if uses[split] == 1 else part_for(_TABLE.sub(r"\1", path.name)))
        for path, split in splits.items()
    ]
