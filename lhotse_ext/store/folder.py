"""What a dataset's folder holds and where: its manifests, its rejections, and ``job.json``, which lists its fields."""

import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import msgspec

from lhotse_ext.errors import ConfigError, DataError, Rejection
from lhotse_ext.files import copy_file, replacing, same_content, write_jsonl
from lhotse_ext.store.fields import FORMAT, NewerFormatError, check_format
from lhotse_ext.store.manifests import is_shar, manifest_kind
from lhotse_ext.store.parts import is_training, part_name
from lhotse_ext.store.provenance import Provenance

#: How Lhotse's recipes name their manifests: ``[corpus_]cuts[_part].jsonl.gz``.
MANIFEST_NAME = re.compile(
    r"(?:(?P<corpus>.*?)[_-])??(?P<kind>cuts|recordings|supervisions)(?:[_-](?P<part>.+?))?\.jsonl?(?:\.gz)?"
)
_COPIES = "before-extraction"
_log = logging.getLogger(__name__)


def manifest_path(output_dir: Path, part: str) -> Path:
    """Where a part of a corpus is written."""
    return output_dir / f"{part_name('cuts', part)}.jsonl.gz"


def check_part_name(part: object) -> None:
    if not isinstance(part, str) or not re.fullmatch(r"[\w.-]*", part):
        raise ConfigError(f"The part name {part!r} becomes a file name: use letters, digits, '_', '-' and '.'.")


def part_of(manifest: Path) -> str:
    """The reverse of :func:`manifest_path`."""
    return manifest.name.removeprefix("cuts").removesuffix(".jsonl.gz").removeprefix("_")


def written_manifests(folder: Path) -> set[Path]:
    """The files in ``folder`` that have a name which :func:`manifest_path` gives."""
    return {*folder.glob("cuts.jsonl.gz"), *folder.glob("cuts_*.jsonl.gz")}


def refuse_other_manifests(output_dir: Path, parts: Iterable[str]) -> None:
    """A folder's manifests are read as one corpus, so none may be left over from another."""
    if others := sorted(written_manifests(output_dir) - {manifest_path(output_dir, part) for part in parts}):
        raise ConfigError(
            f"{output_dir} holds {', '.join(other.name for other in others)}, which this corpus would not "
            "replace, so old and new cuts would be mixed. Remove them, or choose another output folder."
        )


def cut_manifests(folder: Path) -> dict[str, Path]:
    """The cut manifests in ``folder`` by part, with training data first. The result is empty if there are none.

    :raises DataError: two manifests claim the same part, and neither has the name that we would write it under.
    """
    found: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        name = MANIFEST_NAME.fullmatch(path.name)
        if not name or name["kind"] != "cuts" or path.name.startswith(".") or not path.is_file():
            continue
        if not _holds_cuts(path):
            continue
        part = "" if name["part"] in (None, "all") else name["part"]
        if path != (written := manifest_path(folder, part)) and written.is_file():
            _log.warning("%s: reading %s, not %s. To read that one, give it by name.", folder, written.name, path.name)
            continue
        if part in found:
            what = f"its {part} part" if part else "the corpus"
            raise DataError(f"{folder}: {what} could be any of {found[part].name}, {path.name}. Give the one to read.")
        found[part] = path
    return {part: found[part] for part in sorted(found, key=lambda part: (not is_training(part), part))}


def find_parts(path: Path) -> dict[str, Path]:
    """The parts of the stored dataset at ``path``. Every command finds them here.

    :param path: a folder of cut manifests, one manifest, or a Shar folder. The last two are the single part ``""``.
    :raises ConfigError: there is no dataset at ``path``.
    :raises DataError: its extraction has not finished, or two manifests claim the same part.
    """
    if not path.exists():
        raise ConfigError(f"{path} does not exist. Give a cut manifest, or a folder that holds some.")
    if not path.is_dir() or is_shar(each.name for each in path.iterdir()):
        return {"": path}
    if parts := cut_manifests(path):
        return parts
    if job_path(path).exists():
        raise DataError(f"The extraction in {path} has not finished. Run the same command again to go on.")
    raise ConfigError(
        f"{path} has no cuts.jsonl.gz or cuts_<part>.jsonl.gz. Give a cut manifest, or a folder that "
        "`lhotse-ext prepare` or `lhotse-ext extract` wrote."
    )


def folders_within(folder: Path) -> Iterator[tuple[Path, list[str]]]:
    """``folder`` and those within it, each with the names of its files, but for shards, mixes and saved copies."""
    for parent, children, names in os.walk(folder):
        children[:] = sorted(set(children) - {"shards", "mixes", _COPIES})
        yield Path(parent), sorted(names)


def all_manifests(folder: Path) -> list[Path]:
    """The JSON Lines manifests of cuts, under any name, in :func:`folders_within`. Shar's hold no paths."""
    found: list[Path] = []
    for parent, names in folders_within(folder):
        if not is_shar(names):
            paths = [parent / name for name in names if name.endswith((".jsonl", ".jsonl.gz"))]
            found += filter(_holds_cuts, paths)
    return found


def _holds_cuts(path: Path) -> bool:
    """A file with a name that we write counts even if it is empty or damaged, so that it is reported."""
    name = MANIFEST_NAME.fullmatch(path.name)
    if name and name["kind"] == "cuts" and not name["corpus"] and path.name.endswith((".jsonl.gz", ".jsonl")):
        return True
    return manifest_kind(path) == "cuts"


def keep_copy(path: Path) -> Path | None:
    """Copy a file that is about to be replaced into ``before-extraction/``, beside any earlier versions.

    :return: the copy, or None if this version is there already.
    """
    stem, dot, suffixes = path.name.partition(".jsonl")
    numbers = count(2)
    copy = path.parent / _COPIES / path.name
    while copy.exists():
        if same_content(path, copy):
            return None
        copy = copy.with_name(f"{stem}.{next(numbers)}{dot}{suffixes}")
    copy.parent.mkdir(exist_ok=True)
    copy_file(path, copy)
    return copy


def written_folder(folder: Path) -> Path:
    """Where a dataset remembers what was written of its manifests."""
    return folder / "written"


def unedited_path(folder: Path, part: str) -> Path:
    """The copy of a part's manifest as ``prepare`` or ``extract`` made it, against which edits show."""
    return written_folder(folder) / f"{part_name('unedited', part)}.gz"


def note_place(folder: Path) -> None:
    """Record where ``folder`` is, so that after a move it is known where its manifests' paths started from."""
    if noted_place(folder) != folder.resolve():
        with replacing(written_folder(folder) / "place") as scratch:
            scratch.write_bytes(os.fsencode(folder.resolve()))


def noted_place(folder: Path) -> Path | None:
    path = written_folder(folder) / "place"
    return Path(os.fsdecode(path.read_bytes())) if path.is_file() else None


def shard_folder(folder: Path, field: str, provenance: Mapping[str, Any]) -> Path:
    """The folder of a field's shards. Its name includes the settings, so that different models never mix."""
    return folder / "shards" / f"{field}-{Provenance(provenance).digest()}"


def copied_audio_folder(folder: Path) -> Path:
    """Where the dataset in ``folder`` keeps audio that had to be copied out of its corpus."""
    return folder / "audio"


def job_path(folder: Path) -> Path:
    """The file that lists the fields of an extraction in ``folder``."""
    return folder / "job.json"


def write_fields(folder: Path, fields: Mapping[str, dict[str, Any]]) -> None:
    """Write the folder's ``job.json``, which gives the provenance of each of its fields."""
    with replacing(job_path(folder)) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, "fields": fields}, indent=2) + "\n")


def read_fields(folder: Path) -> dict[str, dict[str, Any]]:
    """The provenance of each field that an extraction into ``folder`` has finished or begun, if there are any."""
    if not (path := job_path(folder)).is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
        check_format(content["format"], path)
        fields = msgspec.convert(content["fields"], dict[str, dict[str, Any]])
        for provenance in fields.values():
            msgspec.convert(provenance, _RequiredEntries)
    except NewerFormatError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise DataError(
            f"{path} is damaged or was not written by lhotse-ext ({error!r}). Move it away and run again with "
            "every field: finished arrays are found without it."
        ) from error
    return fields


class _RequiredEntries(msgspec.Struct):
    extractor: str | None
    frame_shift: float | None


def rejections_path(folder: Path) -> Path:
    """The file that lists what was left out of the dataset in ``folder``."""
    return folder / "rejected.jsonl"


def write_rejections(folder: Path, rejected: Iterable[Rejection]) -> None:
    """Replace the folder's list of what was left out."""
    write_jsonl(rejections_path(folder), (each.to_dict() for each in rejected))


def read_rejections(folder: Path) -> Iterator[Rejection]:
    """What was left out of the dataset in ``folder``. A damaged line is itself given as a rejection."""
    path = rejections_path(folder)
    if not path.is_file():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            try:
                yield Rejection(**json.loads(line))
            except (TypeError, ValueError, RecursionError):
                yield Rejection(f"line {number}", f"this line of {path.name} is unreadable")
