"""``prepare``: a corpus becomes cut manifests on disk."""

import gzip
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path

from lhotse import CutSet

from lhotse_ext.corpora.compact import CompactMap
from lhotse_ext.corpora.layouts.lhotse_manifests import CutManifest, LibriHeavy, SharFolder
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.records import CutRow
from lhotse_ext.corpora.scan import Corpus, CorpusScan
from lhotse_ext.errors import ConfigError, DataError, Rejection
from lhotse_ext.files import refuse_to_replace, same_content, user_path, writing_in
from lhotse_ext.store.folder import (
    job_path,
    manifest_path,
    refuse_other_manifests,
    rejections_path,
    unedited_path,
    write_rejections,
    written_folder,
    written_manifests,
)
from lhotse_ext.store.manifests import checked_cuts, manifest_rows, open_cuts
from lhotse_ext.store.publishing import writing_manifest
from lhotse_ext.text.conversations import read_messages

#: The manifests of all parts are open at once.
MAX_PARTS = 200


@dataclass
class PartSummary:
    """The size of a part, and its first cut, by which a wrong column shows at a glance."""

    manifest: Path
    count: int = 0
    seconds: float = 0.0
    speakers: CompactMap = field(default_factory=CompactMap)
    #: The first cut that has a supervision.
    example: CutRow | None = None
    _last_speaker: str = ""

    def add(self, row: CutRow) -> None:
        """Count one more cut."""
        self.count += 1
        self.seconds += _duration(row)
        for supervision in row.get("supervisions", ()):
            self.example = self.example or row
            if (speaker := supervision.get("speaker")) and speaker != self._last_speaker:
                self.speakers.claim(str(speaker))
                self._last_speaker = speaker

    def __str__(self) -> str:
        length = f"{self.seconds / 3600:,.1f} h" if self.seconds >= 3600 else f"{self.seconds:,.1f} s"
        size = f"{self.manifest}: {_count(self.count, 'cut')}, {length}"
        if self.speakers:
            size += f", {_count(len(self.speakers), 'speaker')}"
        if not self.example:
            return size
        text, speaker = (self.example["supervisions"][0].get(name) for name in ("text", "speaker"))
        details = [f"id {self.example['id']!r}"]
        if speaker:
            details.append(f"speaker {_shorten(str(speaker))!r}")
        turns = []
        with suppress(DataError):  # Most cuts have no messages.
            turns = read_messages((self.example.get("custom") or {}).get("messages"))
        details += [f"{turn['role']} {_shorten(turn['content'])!r}" for turn in turns[-2:]]
        if text or not turns:
            details.append(f"text {_shorten(text)!r}" if text else "no text")
        return f"{size}\n  first: {', '.join(details)}"


def prepare(
    corpus: str | Path, output_dir: str | Path, *, options: CorpusOptions | None = None, overwrite: bool = False
) -> Corpus:
    """Turn a corpus into Lhotse cut manifests.

    Writes ``cuts.jsonl.gz``, or ``cuts_<part>.jsonl.gz`` for each part, and ``rejected.jsonl`` with the id of
    each row that was left out and the reason. Each file is replaced whole or not at all.

    Example::

        >>> corpus = prepare("LJSpeech-1.1", "data/ljspeech")
        >>> cuts = corpus.parts[""]

    :param corpus: a corpus folder, a table, a Lhotse manifest or ``hf://datasets/OWNER/NAME``.
    :param output_dir: where to write; created if needed.
    :param options: overrides for what is otherwise inferred.
    :param overwrite: replace files of those names even if another program wrote them.
    :return: the cuts by part, and the rejections. The cuts are built in memory when ``parts`` is first used; to
        stream them instead, call ``read_corpus(output_dir)``.
    :raises DataError: if the corpus is ambiguous, none of it is usable, or writing fails.
    :raises ConfigError: if a path or an option is wrong.
    """
    output_dir = user_path(output_dir)
    scan = CorpusScan(corpus, options, output_dir)
    parts = write_corpus(scan, output_dir, overwrite)
    if scan.stored:
        return Corpus({part: open_cuts(summary.manifest) for part, summary in parts.items()}, scan.rejected)
    return _CompressedCorpus({part: summary.manifest.read_bytes() for part, summary in parts.items()}, scan.rejected)


def write_corpus(scan: CorpusScan, output_dir: Path, overwrite: bool = False) -> dict[str, PartSummary]:
    """Write the manifests and the list of rejections, and say what each part holds."""
    _check_call(scan, output_dir)
    marks = (rejections_path(output_dir), written_folder(output_dir), job_path(output_dir))  # Of a folder of ours.
    refuse_to_replace([rejections_path(output_dir)], _lists_rejections, overwrite)
    refuse_to_replace(sorted(written_manifests(output_dir)), lambda _: any(map(Path.exists, marks)), overwrite)
    stored = ((reader.part, cut.to_dict()) for reader in scan.stored for cut in checked_cuts(reader.open()))
    parts = scan.read(lambda rows: _write_parts(chain(rows, stored), output_dir, not scan.stored, scan.rejected))
    with writing_in(output_dir):
        write_rejections(output_dir, scan.rejected)
    for part, summary in parts.items():
        if not same_content(summary.manifest, unedited_path(output_dir, part)):  # It has kept the user's edits.
            parts[part] = PartSummary(summary.manifest)
            for row in manifest_rows(summary.manifest):
                parts[part].add(row)
    return parts


@contextmanager
def staged_corpus(
    corpus: str | Path, options: CorpusOptions | None, output_dir: Path, whole_recordings: bool = False
) -> Iterator[Corpus]:
    """A corpus of any size as lazy CutSets, over manifests that last as long as the block.

    :param output_dir: where audio is copied if it cannot be read in place.
    """
    scan = CorpusScan(corpus, options, user_path(output_dir), whole_recordings=whole_recordings)
    with tempfile.TemporaryDirectory(prefix="lhotse-ext-") as folder:
        written = scan.read(lambda rows: _write_parts(rows, Path(folder), plain=True))
        parts = {part: open_cuts(summary.manifest) for part, summary in written.items()}
        yield Corpus(parts | {reader.part: reader.open() for reader in scan.stored}, scan.rejected)


def _write_parts(
    rows: Iterable[tuple[str, CutRow]], folder: Path, plain: bool, rejected: Sequence[Rejection] = ()
) -> dict[str, PartSummary]:
    """The folder is created at the first row, and no manifest is replaced before the last.

    :param plain: whether the rows hold only JSON's own types, which those of stored cuts may not.
    :param rejected: grows while the rows are read. The folder's finished cuts stay if their audio is only offline.
    """
    parts: dict[str, PartSummary] = {}
    writers: dict[str, Callable[[CutRow], object]] = {}
    with ExitStack() as files:
        for part, row in rows:
            if part not in parts:
                if not parts:
                    files.enter_context(writing_in(folder))
                if len(parts) == MAX_PARTS:
                    raise DataError(
                        f"The corpus has more than {MAX_PARTS} parts: {', '.join(list(parts)[:3])} and so on. "
                        "If these are not its splits, pass --column split= or --no-split-by-folder."
                    )
                parts[part] = PartSummary(manifest_path(folder, part))
                writers[part] = files.enter_context(writing_manifest(folder, part, plain, rejected))
            writers[part](row)
            parts[part].add(row)
        refuse_other_manifests(folder, parts)
    return parts


def _check_call(scan: CorpusScan, output_dir: Path) -> None:
    if output_dir.exists() and not output_dir.is_dir():
        raise ConfigError(f"{output_dir} is a file. Give a folder to write to.")
    for reader in scan.readers:
        if isinstance(reader, SharFolder):
            raise ConfigError(f"{reader.path} is a Shar folder and needs no preparing. Give it to extract.")
        if isinstance(reader, CutManifest | LibriHeavy) and reader.path.parent.resolve() == output_dir.resolve():
            raise ConfigError(
                f"{reader.path} would be both read and written. Choose another output folder, or to "
                "prepare the corpus afresh, remove that file."
            )


def _lists_rejections(path: Path) -> bool:
    with path.open("rb") as file:
        return not (start := file.readline(4096)) or bool(re.match(rb'\{"id": ?".*?(", ?"reason":|.{4000})', start))


class _CompressedCorpus(Corpus):
    """Holds the manifests' bytes, which are a fiftieth the size of their cuts, until the cuts are asked for."""

    def __init__(self, manifests: Mapping[str, bytes], rejected: list[Rejection]) -> None:
        self._manifests, self.rejected = manifests, rejected

    @cached_property
    def parts(self) -> dict[str, CutSet]:  # type: ignore[override]
        return {
            part: CutSet.from_dicts(map(json.loads, gzip.open(io.BytesIO(data))))
            for part, data in self._manifests.items()
        }


def _duration(row: CutRow) -> float:
    """A mixed cut states no duration, and lasts until its last track ends."""
    if "tracks" in row:
        return max(track.get("offset", 0.0) + _duration(track["cut"]) for track in row["tracks"])
    return row["duration"]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _shorten(text: str) -> str:
    return text if len(text) <= 50 else f"{text[:47]}..."
