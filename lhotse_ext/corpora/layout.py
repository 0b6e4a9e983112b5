"""Finding the files that make up a corpus, and the part that each one belongs to."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from lhotse_ext.corpora.corpus import part_name
from lhotse_ext.corpora.manifests import SHARD, manifest_kind
from lhotse_ext.corpora.names import SIDES, SPLITS, split_audio_suffix
from lhotse_ext.corpora.sidecars import walk_clips
from lhotse_ext.errors import ConfigError, DataError

_TABLE = re.compile(r"(.+)\.(csv|tsv|psv|jsonl|ndjson|json|txt|list)(\.gz)?", re.IGNORECASE)
_MANIFEST = re.compile(r"(?:(.*?)[_-])??(cuts|recordings|supervisions)(?:[_-](.+?))?\.jsonl?(?:\.gz)?")
_NOT_TABLES = re.compile(
    r"(readme|licen[cs]e|copying|notes?|changelog|requirements|rejected|job|config|dataset_infos?)\.",
    re.IGNORECASE,
)
#: Tables that hold a whole corpus, whatever lies beside them.
_MAIN_TABLES = ("metadata.csv", "metadata.jsonl", "metadata.tsv", "metadata.txt", "metadata.json")
_MAX_DEPTH = 3


class Source(NamedTuple):
    """A file or folder that gives one part of a corpus (or several, for a table of pairs or splits)."""

    kind: Literal["table", "sidecars", "cuts", "shar", "recordings"]
    path: Path
    part: str = ""
    #: The manifest that goes with one of recordings.
    supervisions: Path | None = None


def find_sources(path: Path) -> list[Source]:
    """What to read for the folder or file that the user gave."""
    try:
        if path.is_dir():
            return _in_folder(path, 0) or _bare_audio(path)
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
    visible = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "~$")))
    stems = {stem.casefold() for stem, suffix in (split_audio_suffix(p.name) for p in visible) if suffix}
    files = [path for path in visible if _TABLE.fullmatch(path.name) and not _is_sidecar(path, stems)]
    by_name = {path.name.lower(): path for path in files}
    if main := next((by_name[name] for name in _MAIN_TABLES if name in by_name), None):
        return find_sources(main)
    if any(SHARD.fullmatch(path.name) and path.name.startswith("cuts.") for path in files):
        return [Source("shar", folder)]
    if manifests := _manifests(files, "cuts") or _manifests(files, "recordings"):
        return manifests
    tables = [path for path in files if not _NOT_TABLES.match(path.name)]
    if splits := [Source("table", path, split) for path in tables if (split := _split_in(path.name))]:
        return _distinct(folder, splits)
    if "validated.tsv" in by_name:  # Common Voice without its splits.
        return [Source("table", by_name["validated.tsv"])]
    folders = [path for path in visible if path.is_dir()] if depth < _MAX_DEPTH else []
    # A stray text file is more likely notes than a table.
    likely = [path for path in tables if not path.name.lower().endswith((".txt", ".json"))]
    if not likely and (parts := _part_folders(folders, depth)):
        return _distinct(folder, parts)
    has_sidecars = len(likely) != 1 and any(transcript for _, transcript in walk_clips(folder))
    if (likely or tables) and not has_sidecars:
        return _distinct(folder, [s for path in likely or tables for s in find_sources(path)])
    if has_sidecars:
        return [Source("sidecars", folder)]
    # An unpacked archive often has the corpus a folder or two down.
    inner = [(path, sources) for path in folders if (sources := _in_folder(path, depth + 1))]
    if len(inner) > 1:
        raise DataError(f"{folder} holds several corpora: {_names([p for p, _ in inner])}. Give one of them.")
    return inner[0][1] if inner else []


def _part_folders(folders: list[Path], depth: int) -> list[Source]:
    """The sources in subfolders such as ``train`` and ``test``, if those are all that holds audio."""
    parts = {path: _split_in(path.name, whole=True) for path in folders}
    parts |= {path: path.name for path in folders if path.name in SIDES and any(path.glob("cuts*"))}
    if not any(parts.values()) or any(next(walk_clips(path), None) for path in folders if not parts[path]):
        return []
    sources = []
    for path, part in parts.items():
        if part:
            found = _in_folder(path, depth + 1)
            found = found or ([Source("sidecars", path)] if next(walk_clips(path), None) else [])
            sources += [
                source._replace(part=part_name(part, source.part.removeprefix(part))) for source in found
            ]
    return sources


def _bare_audio(folder: Path) -> list[Source]:
    if next(walk_clips(folder), None) is None:
        raise DataError(
            f"{folder} holds no corpus: no table such as metadata.csv, no Lhotse manifest and no audio. "
            "Give the folder that has them, or the table itself."
        )
    return [Source("sidecars", folder)]


def _is_sidecar(path: Path, stems: set[str]) -> bool:
    name = split_audio_suffix(path.stem)[0].casefold()
    return name in stems or name.rpartition(".")[0] in stems


def _manifests(files: list[Path], kind: Literal["cuts", "recordings"]) -> list[Source]:
    """Manifests named as Lhotse names them: ``[corpus_]cuts[_part].jsonl.gz``."""
    sources = []
    for path in files:
        if (name := _MANIFEST.fullmatch(path.name)) and name[2] == kind:
            if kind == "cuts" and path.name.startswith("cuts.json"):
                return [Source(kind, path)]
            if manifest_kind(path) == kind or (kind == "cuts" and not name[1] and path.suffix == ".gz"):
                partner = _partner(path, kind, "supervisions") if kind == "recordings" else None
                sources.append(Source(kind, path, "" if name[3] == "all" else name[3] or "", partner))
    return _distinct(files[0].parent, sources) if sources else []


def _partner(path: Path, kind: str, other: str) -> Path | None:
    before, word, after = re.sub(r"\.jsonl?(\.gz)?$", "", path.name).rpartition(kind)
    names = [f"{before}{other}{after}{suffix}" for suffix in (".jsonl.gz", ".jsonl", ".json.gz", ".json")]
    return next((path.with_name(name) for name in names if word and path.with_name(name).is_file()), None)


def _split_in(name: str, *, whole: bool = False) -> str:
    """The split that a name such as ``dev.tsv`` or ``train_manifest.json`` stands for, or ``""``."""
    words = [name.lower()] if whole else re.split(r"[\W_]+", name.lower())
    return next((SPLITS[word] for word in words if word in SPLITS), "")


def _distinct(folder: Path, sources: list[Source]) -> list[Source]:
    """``sources`` with training data first, if no two of them claim the same part."""
    for source in sources:
        if len(rivals := [other.path for other in sources if other.part == source.part]) > 1:
            what = f"its {source.part} part" if source.part else "the corpus"
            raise DataError(
                f"{folder}: {what} could be any of {_names(rivals)}. Give the one to read as CORPUS."
            )
    return sorted(sources, key=lambda source: (not source.part.startswith("train"), source.part))


def _names(paths: list[Path]) -> str:
    return ", ".join(path.name for path in paths[:8]) + (f" and {len(paths) - 8} more" * (len(paths) > 8))
