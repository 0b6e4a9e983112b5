"""Finding the files that make up a corpus, and the part that each one belongs to."""

import logging
import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from lhotse_ext.corpora.aishell import find_aishell
from lhotse_ext.corpora.names import SPLITS, fold_case, is_paperwork, is_visible, split_audio_suffix
from lhotse_ext.corpora.sidecars import is_sidecar, walk_clips
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.store.folder import MANIFEST_NAME, cut_manifests
from lhotse_ext.store.manifests import SHARD, is_shar, manifest_kind
from lhotse_ext.store.parts import SIDES, part_name

_log = logging.getLogger(__name__)
_TABLE = re.compile(r"(.+)\.(csv|tsv|psv|jsonl|ndjson|json|txt|list)(\.gz)?", re.IGNORECASE)
#: Tables that hold a whole corpus, whatever lies beside them.
_MAIN_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.txt", "metadata.json")
#: Common Voice's other lists, which overlap its splits or are not for training.
_COMMON_VOICE = re.compile(r"((un|in)?validated(_sentences)?|other|reported|clip_durations)\.tsv")
_MAX_DEPTH = 3


class Source(NamedTuple):
    """A file or folder that gives one part of a corpus (or several, for a table of pairs or splits)."""

    kind: Literal["table", "sidecars", "cuts", "shar", "recordings", "aishell"]
    path: Path
    part: str = ""
    #: The manifest that goes with one of recordings.
    supervisions: Path | None = None


def find_sources(path: Path) -> list[Source]:
    """What to read for the folder or file that the user gave."""
    try:
        if path.is_dir():
            sources = _in_folder(path, 0) or _bare_audio(path)
            return sources if len(sources) > 1 else [sources[0]._replace(part="")]
        if not path.exists():
            raise ConfigError(f"{path} does not exist. Give a corpus folder, a table or a Lhotse manifest.")
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if split_audio_suffix(path.name)[1]:
        raise ConfigError(f"{path} is one audio file. Give its folder, or a table that lists it.")
    kind = manifest_kind(path)
    if kind == "cuts" and SHARD.fullmatch(path.name) and any(path.parent.glob("recording.*.tar")):
        raise ConfigError(f"{path} is one shard of a Shar folder and has no audio itself. Give the folder.")
    if kind == "supervisions":
        if not (recordings := _partner(path, "supervisions", "recordings")):
            raise DataError(
                f"{path} holds Lhotse supervisions, which name no audio. Put the recordings beside it, "
                "under the same name with 'recordings' in place of 'supervisions'."
            )
        return [Source("recordings", recordings, supervisions=path)]
    if kind == "recordings":
        return [Source(kind, path, supervisions=_partner(path, "recordings", "supervisions"))]
    return [Source(kind or "table", path)]


def _in_folder(folder: Path, depth: int) -> list[Source]:
    """The sources of the first layout that fits. Empty if ``folder`` has no transcripts and no manifests."""
    names = sorted(filter(is_visible, os.listdir(folder)))  # noqa: PTH208 (there may be millions)
    stems = {fold_case(stem) for stem, suffix in map(split_audio_suffix, names) if suffix}
    files = [folder / name for name in names if _TABLE.fullmatch(name) and not is_sidecar(name, stems)]
    by_name = {path.name.lower(): path for path in files}
    if main := next((by_name[name] for name in _MAIN_TABLES if name in by_name), None):
        return find_sources(main)
    if is_shar(path.name for path in files):
        return [Source("shar", folder)]
    if manifests := [Source("cuts", path, part) for part, path in cut_manifests(folder).items()] or _recordings(files):
        return _distinct(folder, manifests)
    if aishell := find_aishell(folder):
        return [Source("aishell", aishell)]

    tables = [path for path in files if not is_paperwork(path.name)]
    # Beside other tables, a .txt or .json file is more likely notes.
    likely = [path for path in tables if not path.name.lower().endswith((".txt", ".json"))]
    if chosen := _split_tables(folder, likely):
        return chosen
    subfolders = [folder / name for name in next(os.walk(folder))[1] if is_visible(name)]
    subfolders = sorted(subfolders) if depth < _MAX_DEPTH else []
    if not likely and (parts := _part_folders(subfolders, depth)):
        return _distinct(folder, parts)
    transcribed = [bool(clip.transcript) for clip in walk_clips(folder) if clip.audio]
    if any(transcribed) and (not tables or 2 * sum(transcribed) > len(transcribed)):
        _warn_of_unread(likely, "the text files beside the audio")
        return [Source("sidecars", folder)]
    if tables:
        alone = [source for path in likely or tables for source in find_sources(path)]
        return _split_tables(folder, tables) or _distinct(folder, alone)
    return _further_down(folder, subfolders, depth, has_audio=bool(transcribed))


def _split_tables(folder: Path, tables: list[Path]) -> list[Source]:
    """The tables that are named after splits, as Common Voice's and NeMo's are."""
    sources = [Source("table", path, split) for path in tables if (split := _split_in(path.name))]
    sources = sources or [Source("table", path) for path in tables if path.name == "validated.tsv"]
    if sources:
        others = [path for path in tables if not (_split_in(path.name) or _COMMON_VOICE.fullmatch(path.name))]
        _warn_of_unread(others, _names([source.path for source in sources]))
    return _distinct(folder, sources)


def _part_folders(folders: list[Path], depth: int) -> list[Source]:
    """The sources in subfolders such as ``train`` and ``test``, unless others hold transcripts too."""
    parts = {path: SPLITS.get(path.name.lower(), "") for path in folders}
    parts |= {path: path.name for path in folders if path.name in SIDES and any(path.glob("cuts*"))}
    sources = []
    for path, part in parts.items():
        if part:
            found = _in_folder(path, depth + 1) or [Source("sidecars", path)] * _has_audio(path)
            sources += [s._replace(part=part_name(part, s.part.removeprefix(part).lstrip("_"))) for s in found]
    if any(source.kind == "sidecars" for source in sources):
        # Other folders' audio would be lost. Beside tables or manifests, it is what those point to.
        return [] if any(_has_audio(path) for path in folders if not parts[path]) else sources
    return sources


def _further_down(folder: Path, subfolders: list[Path], depth: int, *, has_audio: bool) -> list[Source]:
    """The one corpus in a subfolder, which is where unpacking an archive often leaves it."""
    inner = {path: sources for path in subfolders if (sources := _in_folder(path, depth + 1))}
    if has_audio:  # Then cuts are what an earlier run made of it.
        inner = {path: sources for path, sources in inner.items() if sources[0].kind != "cuts"}
    if len(inner) > 1:
        raise DataError(f"{folder} holds several corpora: {_names(list(inner))}. Give one of them.")
    return next(iter(inner.values()), [])


def _bare_audio(folder: Path) -> list[Source]:
    if not _has_audio(folder):
        raise DataError(
            f"{folder} holds no corpus: no table such as metadata.csv, no Lhotse manifest and no audio. "
            "Give the folder that has them, or the table itself."
        )
    return [Source("sidecars", folder)]


def _has_audio(folder: Path) -> bool:
    return next(walk_clips(folder), None) is not None


def _warn_of_unread(tables: list[Path], instead: str) -> None:
    if tables:
        _log.warning(
            f"{tables[0].parent}: reading {instead}, not {_names(tables)}. To read another table, give it as CORPUS."
        )


def _recordings(files: list[Path]) -> list[Source]:
    """Manifests named as Lhotse names them: ``[corpus_]recordings[_part].jsonl.gz``."""
    return [
        find_sources(path)[0]._replace(part="" if name["part"] in (None, "all") else name["part"])
        for path in files
        if (name := MANIFEST_NAME.fullmatch(path.name)) and name["kind"] == "recordings" == manifest_kind(path)
    ]


def _partner(path: Path, kind: str, other: str) -> Path | None:
    before, word, after = re.sub(r"\.jsonl?(\.gz)?$", "", path.name).rpartition(kind)
    names = [f"{before}{other}{after}{suffix}" for suffix in (".jsonl.gz", ".jsonl", ".json.gz", ".json")]
    return next((path.with_name(name) for name in names if word and path.with_name(name).is_file()), None)


def _split_in(name: str) -> str:
    """The split that a name such as ``dev.tsv`` or ``train_manifest.json`` stands for, or ``""``."""
    return next((SPLITS[word] for word in re.split(r"[\W_]+", name.lower()) if word in SPLITS), "")


def _distinct(folder: Path, sources: list[Source]) -> list[Source]:
    """``sources`` with training data first, if no two of them claim the same part."""
    for part in dict.fromkeys(source.part for source in sources):
        if len(rivals := [source.path for source in sources if source.part == part]) > 1:
            what = f"its {part} part" if part else "the corpus"
            raise DataError(f"{folder}: {what} could be any of {_names(rivals)}. Give the one to read as CORPUS.")
    return sorted(sources, key=lambda source: (not source.part.startswith("train"), source.part))


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:8]) + (f" and {len(paths) - 8} more" * (len(paths) > 8))
