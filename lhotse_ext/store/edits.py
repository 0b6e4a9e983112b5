"""Replacing a manifest without losing what was added to it since it was written, such as word times.

The folder keeps each manifest as ``extract`` wrote it. Whatever differs from that copy is an edit, and it is merged
into the new manifest as a version control system would merge it.
"""

import logging
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from lhotse_ext.files import compressing, copy_file, plain_json_line, same_content, scratch_in, writing_in
from lhotse_ext.store.folder import job_path, keep_copy, manifest_path, unedited_path, written_manifests
from lhotse_ext.store.job import Job
from lhotse_ext.store.manifests import UNREADABLE
from lhotse_ext.store.paths import manifest_rows
from lhotse_ext.store.rows import Row, decode_row, lines_of, outline, stored_fields

_ABSENT: Any = object()

_log = logging.getLogger(__name__)


def publish(job: Job, part: str, draft: Path, comes_from_folder: bool) -> None:
    """Make ``draft`` the manifest of ``part``, with the edits of the manifest that it replaces.

    :param comes_from_folder: the draft was made from the manifest itself, so it already holds edits, and cannot
        serve to tell them later.
    """
    manifest, unedited = manifest_path(job.folder, part), unedited_path(job.folder, part)
    if not same_content(manifest, draft):
        if manifest.exists() and not same_content(manifest, unedited):
            _publish_with_edits(draft, manifest, unedited, job.fields)
        else:
            copy_file(draft, manifest)
    if not comes_from_folder:
        copy_file(draft, unedited)


@contextmanager
def keeping_later_work(folder: Path) -> Iterator[None]:
    """For a block that writes a folder's manifests afresh: keep a copy of each one that has fields or word times."""
    copies = {}
    for manifest in sorted(written_manifests(folder)):
        if job_path(folder).exists() or _has_word_times(manifest):
            with writing_in(folder):
                if copy := keep_copy(manifest):
                    copies[manifest] = copy
    try:
        yield
    finally:
        for manifest, copy in copies.items():
            if same_content(manifest, copy):
                copy.unlink(missing_ok=True)
            else:
                _log.warning("%s was replaced, with any fields and word times. It is kept as %s.", manifest, copy)


def _has_word_times(manifest: Path) -> bool:
    try:
        with manifest.open("rb") as file:
            return any(b'"alignment"' in line for line in lines_of(file, compressed=True))
    except UNREADABLE:  # Writing a damaged manifest again is the way to mend it.
        return False


def _publish_with_edits(draft: Path, manifest: Path, unedited: Path, fields: Collection[str]) -> None:
    with (
        closing(_RowsById(manifest)) as present,
        closing(_RowsById(unedited)) as original,
        scratch_in(manifest.parent) as merged,
    ):
        # Without the original, as in a folder of the first release, any difference from the draft may be an edit.
        is_edited, is_changed, count = unedited.exists(), False, 0
        with merged.open("wb") as file, compressing(file) as stream:
            for count, new in enumerate(manifest_rows(draft), start=1):
                position, old = present.get(new["id"])
                row = _merge_cut(original.get(new["id"])[1], old, new, fields) if old else new
                is_changed |= position != count or row != old
                is_edited |= position != count or _editable(old, fields) != _editable(new, fields)
                stream.write(plain_json_line(row))
        has_other_cuts = present.is_damaged or present.count != count
        if not is_changed and not has_other_cuts:
            return
        if (is_edited or has_other_cuts) and (copy := keep_copy(manifest)):
            _log.warning(
                "%s is not as `extract` left it. What was added to its cuts stays, unless their audio or text has "
                "changed. The whole file is kept as %s.",
                manifest,
                copy,
            )
        copy_file(merged, manifest)


def _merge_cut(original: Row, edited: Row, new: Row, fields: Collection[str]) -> Row:
    """``new`` with the edits that lead from ``original``, which is empty if it is not known, to ``edited``."""
    same_span = all(edited.get(key) == new[key] for key in ("start", "duration", "channel"))
    if not same_span or not (_array_keys(edited) or _array_keys(original)) & _array_keys(new):
        return new
    before, theirs, ours = (_editable(row, fields) for row in (original, edited, new))
    if not original:  # A supervision that the corpus has dropped would look like one that was added.
        before["supervisions"] = {
            key: each for key, each in theirs["supervisions"].items() if key not in ours["supervisions"]
        }
    merged = _merge(before, theirs, ours)
    for key, supervision in merged["supervisions"].items():
        if supervision.get("text") != theirs["supervisions"].get(key, supervision).get("text"):
            return new  # The corpus has another text now, which word times and the like would not fit.
    row = {**new, "supervisions": list(merged["supervisions"].values()), "features": merged["features"]}
    row["custom"] = {key: value for key, value in new["custom"].items() if _is_field(key, fields)} | merged["custom"]
    return {key: value for key, value in row.items() if value is not None}


def _merge(original: Any, edited: Any, new: Any) -> Any:
    """The side that differs from ``original``. If both do, dicts are merged by key, and otherwise ``new`` wins."""
    if edited == original:
        return new
    if new == original:
        return edited
    if not isinstance(edited, dict) or not isinstance(new, dict):
        return new
    sides = original if isinstance(original, dict) else {}, edited, new
    merged = {key: _merge(*(side.get(key, _ABSENT) for side in sides)) for key in new | edited}
    return {key: value for key, value in merged.items() if value is not _ABSENT}


def _editable(row: Row, fields: Collection[str]) -> Row:
    """What a user may change in a cut and still have the same audio. Supervisions are keyed by their ids."""
    supervisions: dict[tuple[Any, int], Row] = {}
    repeats: dict[Any, int] = {}
    for each in row.get("supervisions") or []:
        repeats[each.get("id")] = repeats.get(each.get("id"), 0) + 1
        supervisions[each.get("id"), repeats[each.get("id")]] = each
    custom = {key: value for key, value in (row.get("custom") or {}).items() if not _is_field(key, fields)}
    return {"supervisions": supervisions, "custom": custom, "features": row.get("features")}


def _is_field(key: str, fields: Collection[str]) -> bool:
    return key.removesuffix("_info") in fields


def _array_keys(row: Row) -> set[str]:
    """Two cuts have the same audio if they share one of these."""
    return {array["storage_key"] for array in stored_fields(row).values()}


class _RowsById:
    """The rows of a manifest, which may be missing or damaged, in a temporary database instead of in memory."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE rows (id TEXT PRIMARY KEY, position INTEGER, line BLOB)")
        self.count, self.is_damaged = 0, False
        try:
            with path.open("rb") as file:
                for line in lines_of(file, compressed=True):
                    self.count += 1
                    values = ascii(outline(line).id), self.count, line
                    self._database.execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?)", values)
        except UNREADABLE:
            self.is_damaged = True

    def get(self, cut_id: str) -> tuple[int, Row]:
        """The position of a cut, from 1, and its row. They are 0 and empty if there is no such cut."""
        found = self._database.execute("SELECT position, line FROM rows WHERE id = ?", [ascii(cut_id)]).fetchone()
        return (found[0], decode_row(found[1])) if found else (0, {})

    def close(self) -> None:
        self._database.close()
