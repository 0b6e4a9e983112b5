"""``merge``: one self-contained folder from several datasets.

A first pass enters every cut in the ledger (:mod:`.merge_ledger`), and refuses what cannot go together before anything
is written. A second copies each cut's data (:mod:`.copying`) and settles its names. The manifests are written last.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from lhotse.cut.data import DataCut
from tqdm import tqdm

from lhotse_ext.corpora import Corpus
from lhotse_ext.corpora.preparing import PartSummary
from lhotse_ext.errors import ConfigError, DataError, Rejection, describe_rejections
from lhotse_ext.extraction.job import Job
from lhotse_ext.extractors.registry import is_local_path
from lhotse_ext.extractors.settings import check_choice
from lhotse_ext.faults.fields import spoken_tracks
from lhotse_ext.faults.models import OneModel
from lhotse_ext.files import plain_json_line, replacing, user_path, writing_in
from lhotse_ext.reshaping.copying import ArrayCopier, AudioCopier, digests_of_fields, is_extracted, tracks_of
from lhotse_ext.reshaping.merge_inputs import Input, Mergeable, cuts_of, open_inputs
from lhotse_ext.reshaping.merge_ledger import Ledger, Namesakes
from lhotse_ext.reshaping.ties import Census
from lhotse_ext.store.fields import arrays_of
from lhotse_ext.store.folder import (
    job_path,
    manifest_path,
    read_fields,
    refuse_other_manifests,
    rejections_path,
    write_fields,
    write_rejections,
    written_folder,
    written_manifests,
)
from lhotse_ext.store.hdf5 import close_files
from lhotse_ext.store.keys import is_among
from lhotse_ext.store.manifests import Row, decode_row, files_in, open_cuts, row_of, stored_fields
from lhotse_ext.store.parts import is_held_out, side_of, split_of
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.store.pruning import note_use
from lhotse_ext.store.publishing import writing_manifest
from lhotse_ext.terminal import echo

PartialFields = Literal["refuse", "keep", "drop"]

_CUTS_PER_REOPENING = 256  # HDF5 caches the index of every array that was read, until the file is closed.
_SHAR_KEYS = ("shard_origin", "shar_epoch")  # Lhotse's reader adds them, and the first is a path.


def merge(
    inputs: Mergeable | Iterable[Mergeable],
    output_dir: str | os.PathLike[str],
    *,
    with_audio: bool = False,
    same_speakers: bool = False,
    partial_fields: PartialFields = "refuse",
    progress: bool = True,
) -> Corpus:
    """Write one folder that has the cuts of all ``inputs``, with copies of their arrays. Nothing is computed again.

    Parts of the same name are joined. Cuts without a split go to ``train`` if other inputs have splits. A cut that is
    given twice is kept once, and an id that collides gets the number of its input, as in ``clip-2``. A cut is left out,
    with its partner, and listed in ``rejected.jsonl`` if its data is lost, damaged or stale, or if it is a training cut
    whose recording is also held out. Calling it again goes on after a kill, or adds further inputs.

    :param inputs: one or several of these: a dataset's folder, a manifest, a Shar folder, a CutSet, CutSets by part.
    :param with_audio: copy the audio too. A recording is copied once, as it is. If the cuts need little of it, each
        gets a lossless excerpt, and ``cut.excerpt_of`` says where that was. The path of a local model is left out
        too, so decoding then needs ``--model`` unless the weights are those of the default model.
    :param same_speakers: equal names of speakers mean one person in all inputs. By default they do only where their
        clips share a folder of audio or of arrays, as those of two subsets do, and are told apart otherwise. A
        supervision then has the old name as ``speaker_before_merge``, by which :func:`split` keeps namesakes together.
    :param partial_fields: what to do with a field that only some inputs have. With ``"keep"``, a later ``extract``
        on the folder computes the rest.
    :param progress: print a progress bar and a closing summary to standard error.
    :return: the cuts by part, lazily read, and the rejections.
    :raises ConfigError: a field comes from different models, or ``output_dir`` holds other cuts.
    :raises DataError: most cuts of an input are unusable, or ``output_dir`` cannot be written to.
    """
    check_choice("partial_fields", partial_fields, PartialFields)
    several: Any = [inputs] if isinstance(inputs, str | os.PathLike | CutSet | Mapping) else inputs
    summary = write_merged(several, output_dir, with_audio, same_speakers, partial_fields, progress)
    if progress:
        echo(summary, err=True)
    return Corpus({part: open_cuts(each.manifest) for part, each in summary.parts.items()}, summary.rejected)


class Summary(NamedTuple):
    """What a merge wrote, and what its user should know."""

    parts: dict[str, PartSummary]
    rejected: list[Rejection]
    remarks: list[str]

    def __str__(self) -> str:
        return "\n".join([*map(str, self.parts.values()), *self.remarks])


def write_merged(
    inputs: Iterable[Mergeable],
    output_dir: str | os.PathLike[str],
    with_audio: bool,
    same_speakers: bool,
    partial_fields: PartialFields,
    progress: bool,
) -> Summary:
    """:func:`merge` for the command, which prints the summary."""
    folder = user_path(output_dir).resolve()
    with Ledger(same_speakers) as ledger:
        work = _Merge(open_inputs(inputs, folder), folder, ledger, bool(with_audio))
        work.survey(partial_fields, progress)
        with writing_in(folder):
            work.copy(progress)
            return Summary(work.publish(), work.rejected, list(work.remarks()))


class _Merge:
    def __init__(self, inputs: list[Input], folder: Path, ledger: Ledger, with_audio: bool) -> None:
        self._inputs, self._folder, self._ledger, self._with_audio = inputs, folder, ledger, with_audio
        self._audio, self._arrays = AudioCopier(folder, ledger, with_audio), ArrayCopier(folder, ledger)
        self._fields, self._receipt = _Fields(inputs), _Receipt(folder, with_audio)
        self._sizes: Counter[int] = Counter()  # The cuts of each input,
        self._unusable: Counter[int] = Counter()  # and how many of them were left out for a fault.
        self._repeated = 0
        self.rejected: list[Rejection] = []

    def survey(self, partial_fields: PartialFields, progress: bool) -> None:
        self._receipt.refuse_other_folders()
        for number, (index, part, cut) in enumerate(_with_bar(cuts_of(self._inputs), "Reading", None, progress)):
            self._sizes[index] += 1
            self._ledger.add(number, index, part, cut)
            for track in spoken_tracks(cut):
                self._fields.add(index, part, track)
                self._audio.foresee(track)
        if not self._sizes:
            raise DataError("There are no cuts to merge.")
        self._fields.settle(partial_fields)
        if self._with_audio:
            extracted = self._fields.extracted
            self._fields.extracted = {name: _without_path_of_model(each) for name, each in extracted.items()}
        self._receipt.refuse_to_lose(self._ledger.kept_places())
        refuse_other_manifests(self._folder, {part for each in self._inputs for part in each.parts})

    def copy(self, progress: bool) -> None:
        if not written_manifests(self._folder):
            self._receipt.write(np.empty(0, np.int64))
            write_fields(self._folder, self._fields.extracted)  # Until there are manifests, it says "not finished".
        leaks = self._find_leaks(progress)
        cuts = _with_bar(cuts_of(self._inputs), "Copying", self._sizes.total(), progress)
        with closing(self._arrays):
            for number, (_, _, cut) in enumerate(cuts):
                if number % _CUTS_PER_REOPENING == 0:
                    close_files()
                if (namesakes := self._ledger.namesakes(number, cut)).own.is_kept:  # Its partner may have failed.
                    self._take(cut, namesakes, leaks[number])
        for index, unusable in self._unusable.items():
            if 2 * unusable > self._sizes[index]:
                raise DataError(
                    f"{unusable:,} of the {self._sizes[index]:,} cuts of {self._inputs[index].name} cannot be copied, "
                    f"so no manifest was written. {describe_rejections(self.rejected)}"
                )

    def publish(self) -> dict[str, PartSummary]:
        folder, places = self._folder, self._ledger.kept_places()
        self._receipt.refuse_to_lose(places)
        self._receipt.write(places)
        write_fields(folder, read_fields(folder) | self._fields.extracted)
        write_rejections(folder, self.rejected)
        parts, writers = {}, {}
        with ExitStack() as manifests:
            for part, line in self._ledger.kept_lines():
                if part not in parts:
                    parts[part] = PartSummary(manifest_path(folder, part))
                    writers[part] = manifests.enter_context(writing_manifest(folder, part, plain=True))
                writers[part](row := decode_row(line))
                parts[part].add(row)
        for each in parts.values():
            note_use(each.manifest, self._audio.mixes.values())
        Job(folder, {}).remove_leftovers()
        return parts

    def remarks(self) -> Iterator[str]:
        renamed = +self._ledger.renamed
        if self._repeated:
            yield f"{self._repeated:,} cut(s) were given twice, and are kept once."
        if renamed:
            yield f"Told apart by new ids: {', '.join(f'{count:,} {kind}(s)' for kind, count in renamed.items())}."
        if renamed["speaker"]:
            yield "If speakers of the same name are the same people, run again with --same-speakers."
        if self._audio.left_outside:
            yield f"The audio stays where it is, such as {self._audio.left_outside}. --with-audio copies it."
        if self.rejected:
            yield describe_rejections(self.rejected, rejections_path(self._folder))

    def _find_leaks(self, progress: bool) -> np.ndarray:
        """A mask of the cuts that are not held out, though their recording is."""
        parts = [(part, cuts) for each in self._inputs for part, cuts in each.parts.items()]
        if len({is_held_out(part) for part, _ in parts}) < 2:
            return np.zeros(self._sizes.total(), bool)
        census = Census({f"{number}. {part}": cuts for number, (part, cuts) in enumerate(parts, start=1)}, 0, progress)
        sizes = [numbers.stop - numbers.start for numbers in census.ranges.values()]
        held_out = np.repeat([is_held_out(part) for part, _ in parts], sizes)
        return census.leaks(held_out)

    def _take(self, cut: Cut, namesakes: Namesakes, is_leak: bool) -> None:
        """Keep a cut, or else drop it together with its partner."""
        own, unit = namesakes.own, namesakes.unit(namesakes.own)
        row = cut.to_dict() if cut.is_in_memory else row_of(cut)
        paths, reason = [path for _, _, path in files_in(row)], ""
        try:
            namesakes.check_pair()
            if is_leak:
                reason = "Its recording is also held out, so it must not be trained on."
            elif not (copy := namesakes.earlier_copy()):
                self._copy(cut, row, namesakes)
                return
            elif all(one.content == other.content for one, other in copy):
                self._repeated += len(unit)
            else:
                reason = f"Input {copy[0][1].input + 1} has it with another text, value or field, and came first."
        except DataError as error:
            reason = str(error)
            self._unusable[own.input] += len(unit)
        self._ledger.drop(unit)
        for path in filter(None, paths):  # The list goes with the folder, which is to name no path of its sources.
            reason = reason.replace(path, Path(path).name)
        if reason:
            self.rejected.append(Rejection(cut.id, f"In input {own.input + 1}: {reason}", split_of(own.part) or None))

    def _copy(self, cut: Cut, row: Row, namesakes: Namesakes) -> None:
        tracks, digests = list(tracks_of(cut, row)), []
        for track, entry in tracks:
            dropped = self._fields.dropped[side_of(namesakes.own.part)]
            for key in (*_SHAR_KEYS, *dropped, *(f"{name}_info" for name in dropped)):
                (entry.get("custom") or {}).pop(key, None)
            digests.append(digests_of_fields(track, stored_fields(entry)))
        self._audio.copy(cut, row)
        for (track, entry), of_track in zip(tracks, digests, strict=True):
            self._arrays.copy_fields(track, entry, of_track)
            for name in stored_fields(entry) if self._with_audio else ():
                info = entry["custom"][f"{name}_info"]
                entry["custom"][f"{name}_info"] = _without_path_of_model(info) if isinstance(info, dict) else info
        self._arrays.copy_rest(row)
        self._ledger.tell_apart(row, [entry for _, entry in tracks], namesakes)
        self._ledger.keep(namesakes.own.number, plain_json_line(row))


class _Fields:
    """The fields of the inputs. One model must have made all of each.

    :ivar extracted: the provenance of those that ``extract`` made, for ``job.json``.
    :ivar dropped: by side, those that the result goes without.
    """

    def __init__(self, inputs: list[Input]) -> None:
        self._inputs, self._models = inputs, OneModel()
        self._names: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))  # By side and input.
        self._features: dict[str, tuple[tuple, str]] = {}  # By side, the kind of Lhotse's own, and the first cut.
        self.extracted: dict[str, dict[str, Any]] = {}
        self.dropped: dict[str, set[str]] = defaultdict(set)

    def add(self, index: int, part: str, cut: DataCut) -> None:
        names = self._names[side_of(part)][index]
        for name in arrays_of(cut):
            if (provenance := Provenance.of(cut, name)).extractor:
                self._models.check(cut, name)
                names.add(name)
            if is_extracted(cut, name):
                self.extracted.setdefault(name, provenance.to_dict())
        if cut.has_features:
            kind = cut.features.type, cut.features.num_features, round(cut.features.frame_shift, 4)
            first_kind, first_id = self._features.setdefault(side_of(part), (kind, cut.id))
            if kind != first_kind:
                raise ConfigError(
                    f"Cuts {first_id!r} and {cut.id!r} have different features: their type, width and frame shift are "
                    f"{first_kind} and {kind}. Compute them alike, or remove them with cuts.drop_features()."
                )

    def settle(self, partial_fields: PartialFields) -> None:
        for side, by_input in self._names.items():
            partial = set.union(*by_input.values()) - set.intersection(*by_input.values())
            if partial and partial_fields == "refuse":
                name = min(partial)
                having = {name in names: self._inputs[index].name for index, names in by_input.items()}
                raise ConfigError(
                    f"{having[True]} has the field {name!r}, and {having[False]} does not. Extract it there first, or "
                    "pass --partial-fields drop to go without it, or --partial-fields keep to extract the rest later."
                )
            self.dropped[side] = partial if partial_fields == "drop" else set()
        staying = {
            name for side, each in self._names.items() for name in set.union(*each.values()) - self.dropped[side]
        }
        self.extracted = {name: each for name, each in self.extracted.items() if name in staying}


class _Receipt:
    """Says that ``merge`` wrote a folder, and of which cuts. Their sources may be gone, so no later run may lose one.

    Each cut has eight bytes: a digest of where it came from, whose lowest bit says that its audio was copied.
    """

    def __init__(self, folder: Path, with_audio: bool) -> None:
        self._folder, self._path, self._with_audio = folder, written_folder(folder) / "merged", with_audio

    def refuse_other_folders(self) -> None:
        if self._folder.exists() and not self._folder.is_dir():
            raise ConfigError(f"{self._folder} is a file. Give a new folder for the result, last of all.")
        files = [*sorted(written_manifests(self._folder)), job_path(self._folder), rejections_path(self._folder)]
        if not self._path.exists() and (present := next(filter(Path.exists, files), None)):
            raise ConfigError(f"{present} was not written by merge. Give a new folder for the result, last of all.")

    def refuse_to_lose(self, places: np.ndarray) -> None:
        if not self._path.exists() or not written_manifests(self._folder):
            return
        earlier = np.fromfile(self._path, "<i8") | self._with_audio
        if lost := int((~is_among(earlier, self._marked(places))).sum()):
            raise ConfigError(
                f"{self._folder} holds an earlier merge, and {lost:,} of its cuts would be lost or lose their audio. "
                "Choose a new folder. To add to this one's cuts, give it as one of the inputs."
            )

    def write(self, places: np.ndarray) -> None:
        self._path.parent.mkdir(exist_ok=True)
        with replacing(self._path) as scratch:
            scratch.write_bytes(self._marked(places).astype("<i8").tobytes())

    def _marked(self, places: np.ndarray) -> np.ndarray:
        return places & ~1 | self._with_audio


def _without_path_of_model(provenance: dict[str, Any]) -> dict[str, Any]:
    """A path means nothing where the folder is going. The hash of the weights still says which model it was."""
    if provenance.get("weights") and is_local_path(provenance.get("model")):
        return provenance | {"model": None}
    return provenance


def _with_bar(cuts: Iterable[Any], label: str, total: int | None, show: bool) -> Iterable[Any]:
    return tqdm(cuts, label, total, leave=False, unit=" cuts", delay=3, disable=None if show else True)
