"""``align``: word times for every supervision of a CutSet."""

import hashlib
import json
import logging
import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet, SupervisionSegment
from lhotse.cut import Cut, MixedCut
from lhotse.supervision import AlignmentItem
from lhotse.utils import fastcopy
from tqdm import tqdm

from lhotse_ext.alignment.aligner import Aligner, Alignment
from lhotse_ext.audio.commands import refuse_commands
from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.files import refuse_to_replace, user_path, write_jsonl, writing_in
from lhotse_ext.models.devices import choose_device
from lhotse_ext.models.sources import ModelSource
from lhotse_ext.store.manifests import checked_cuts, open_cuts
from lhotse_ext.store.pruning import note_use
from lhotse_ext.text.languages import known_language
from lhotse_ext.text.transcripts import UNEXPLAINED, are_normalised, overhangs, words_are_stale

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"

_REMEDY = f"Pass a CTC model such as {DEFAULT_MODEL}, or a Whisper model such as openai/whisper-base."
_JOURNAL_FORMAT = 2
_OUR_KINDS = ("word", UNEXPLAINED)
_log = logging.getLogger(__name__)


@dataclass
class AlignmentReport:
    """What became of the supervisions.

    :ivar cuts: every input cut, in order, read lazily from the output.
    :ivar aligned: how many got words.
    :ivar kept: how many had words already.
    :ivar failed: why the others have none, by cut id.
    """

    cuts: CutSet = field(default_factory=CutSet)
    aligned: int = 0
    kept: int = 0
    failed: dict[str, str] = field(default_factory=dict)


def align(
    cuts: Iterable[Cut],
    output: str | os.PathLike[str],
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    language: str | None = None,
    device: str = "auto",
    overwrite: bool = False,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> AlignmentReport:
    """Write ``cuts`` to ``output`` with the words of each supervision in ``alignment["word"]``.

    Times are in seconds from the start of the recording, as Lhotse defines them. Words that are there already stay if
    they fit the text. A cut that cannot be aligned is written without words. After an interruption, the same call goes
    on from where it stopped. Speech that the text lacks is listed in ``alignment["unexplained"]``, for ``analyze``.

    :param output: a ``.jsonl`` or ``.jsonl.gz`` file, which may be the one that ``cuts`` is read from.
    :param model: a CTC model such as wav2vec2, or a Whisper model: a hub name or a path.
    :param language: by default each supervision's own. Whisper detects it if there is none, or with ``"auto"``.
    :param overwrite: also align the supervisions that have words already, and replace any other file at ``output``.
    :param cache: a file that remembers the words of each clip and transcript, so that later calls skip them.
    :raises DataError: no cut has words afterwards. Nothing is written then.
    :raises ConfigError: the model is not for the language of a cut, or ``output`` holds other work.
    """
    output = user_path(output)
    if not output.name.endswith((".jsonl", ".jsonl.gz")):
        raise ConfigError(f"{output} must end in .jsonl or .jsonl.gz, so that Lhotse can open it.")
    journal = user_path(cache) if cache else output.with_name(f".{output.name}.unfinished")
    # A program that has its cache from an earlier call wrote the output then, whatever its cuts were.
    may_replace = overwrite or (bool(cache) and journal.exists())
    run = _Run(os.fspath(model), device, language, overwrite, _Journal(journal, os.fspath(model)))
    listed = _Listed()
    # Cuts that can be read twice are checked before any work. Others are checked as they come.
    is_read_once = isinstance(cuts.data if isinstance(cuts, CutSet) else cuts, Iterator)

    def checked() -> Iterator[Cut]:
        for cut in cuts:
            run.check(cut)
            listed.add(cut)
            yield cut
        refuse_to_replace([output], listed.may_replace, may_replace)

    total = float("inf") if is_read_once else sum(1 for _ in checked())

    def rows() -> Iterator[dict[str, Any]]:
        each = checked() if is_read_once else iter(cuts)
        for cut in tqdm(each, "Aligning", unit=" cuts", total=total, disable=None if progress else True):
            if not cut.supervisions:
                run.fail(cut.id, "The cut has no transcript. Add a supervision with its text.")
            yield run.with_words(cut, cut.id).to_dict()
        if not run.report.aligned + run.report.kept:
            reasons = (f"Cut {cut_id!r}: {reason}" for cut_id, reason in run.report.failed.items())
            raise DataError(f"Nothing could be aligned. {next(reasons, 'There are no cuts.')}")

    with writing_in(output.parent):
        write_jsonl(output, rows())
    note_use(output)
    if not cache:
        journal.unlink(missing_ok=True)
    run.report.cuts = CutSet.from_jsonl_lazy(output)
    return run.report


def load_aligner(model: str, device: str = "auto") -> Aligner:
    """The aligner for a CTC or a Whisper model, whichever ``model`` is."""
    source = None if user_path(model).is_file() else ModelSource(model, _REMEDY)
    if source is None or source.config().get("model_type") == "whisper":
        from lhotse_ext.alignment.whisper import WhisperAligner

        return WhisperAligner(model, choose_device(device))
    from lhotse_ext.alignment.ctc import CtcAligner

    return CtcAligner(source, choose_device(device))


@dataclass
class _Run:
    model: str
    device: str
    language: str | None
    overwrite: bool
    journal: "_Journal"
    report: AlignmentReport = field(default_factory=AlignmentReport)

    @cached_property
    def aligner(self) -> Aligner:
        """The model is loaded only when a supervision needs it."""
        return load_aligner(self.model, self.device)

    def check(self, cut: Cut) -> None:
        """Refuse the run if this cut shows that the call is wrong."""
        if cut.is_in_memory:
            raise DataError(
                f"Cut {cut.id!r} holds its data in memory, as cuts from Shar do, and a manifest cannot. "
                "Write it to files first, with cuts.copy_data(FOLDER)."
            )
        for supervision in (each for each in cut.supervisions if self._needs_words(cut, each)):
            refuse_commands(cut)
            if (language := self._language_of(supervision)) and supervision.text:
                aligner = self.aligner
                try:
                    aligner.check_language(language)
                except ConfigError as error:
                    raise ConfigError(f"Cut {cut.id!r} cannot be aligned with {self.model}. {error}") from error

    def _language_of(self, supervision: SupervisionSegment) -> str | None:
        return known_language(self.language or supervision.language)

    def _needs_words(self, cut: Cut, supervision: SupervisionSegment) -> bool:
        words = [word.symbol for word in (supervision.alignment or {}).get("word") or []]
        if self.overwrite or not words:
            return True
        if not cut.has_recording or not supervision.text:
            return False
        # Words that have the text's capitals and punctuation must follow a correction of those too.
        is_spelt_alike = "".join("".join(words).split()) == "".join(supervision.text.split())
        return words_are_stale(supervision) or not (is_spelt_alike or are_normalised(words))

    def fail(self, cut_id: str, reason: str) -> None:
        self.report.failed.setdefault(cut_id, reason)
        _log.warning("Cut %r is not aligned. %s", cut_id, reason)

    def with_words(self, cut: Cut, cut_id: str) -> Cut:
        if isinstance(cut, MixedCut):  # Each track is aligned on its own audio, in its own recording's time.
            tracks = [fastcopy(track, cut=self.with_words(track.cut, cut_id)) for track in cut.tracks]
            return fastcopy(cut, tracks=tracks)
        if not cut.supervisions:
            return cut
        return fastcopy(cut, supervisions=[self._supervision(cut, each, cut_id) for each in cut.supervisions])

    def _supervision(self, cut: Cut, supervision: SupervisionSegment, cut_id: str) -> SupervisionSegment:
        others = {kind: each for kind, each in (supervision.alignment or {}).items() if kind not in _OUR_KINDS}
        if not self._needs_words(cut, supervision):
            self.report.kept += 1
            return supervision
        try:
            found = self._alignment(cut, supervision)
        except DataError as error:
            which = f"Supervision {supervision.id!r}: " if len(cut.supervisions) > 1 else ""
            self.fail(cut_id, f"{which}{error}")
            if not (cut.has_recording and words_are_stale(supervision)):
                return supervision
            return fastcopy(supervision, alignment=others)
        self.report.aligned += 1
        return fastcopy(supervision, alignment=others | found)

    def _alignment(self, cut: Cut, supervision: SupervisionSegment) -> Alignment:
        if not (supervision.text or "").strip():
            raise DataError("The transcript is empty. Add one, or remove the cut.")
        if not cut.has_recording:
            raise DataError("The cut has no recording. Alignment needs audio.")
        if overhangs(supervision, cut):
            raise DataError("The cut holds only a part of the transcript's audio. Align before truncating.")
        start, end = max(supervision.start, 0), min(supervision.end, cut.duration)
        clip = fastcopy(cut, start=cut.start + start, duration=end - start, supervisions=[])
        if isinstance(cut.channel, list):  # Listen only to the speaker's own channels.
            clip = fastcopy(clip, channel=supervision.channel)
        rate, language = self.aligner.sampling_rate, self._language_of(supervision)
        samples = read_cut(clip, [rate])[rate]
        key = self.journal.key(samples, supervision.text, language)
        if (found := self.journal.get(key)) is None:
            found = self.aligner.alignment(samples, rate, supervision.text, language)
            self.journal.add(key, found)
        return {
            kind: [item._replace(start=round(clip.start + item.start, 6)) for item in items]
            for kind, items in found.items()
        }


class _Listed:
    """Hashes of the input cuts, by which an earlier output of the same work is known."""

    def __init__(self) -> None:
        self._cuts, self._texts = array("q"), array("q")

    def add(self, cut: Cut) -> None:
        self._cuts.append(_hash_of_fields(cut))
        self._texts.append(_hash_of_texts(cut))

    def may_replace(self, path: Path) -> bool:
        """Whether a manifest holds these cuts, or was aligned from much the same ones and not corrected since."""
        found, corrected, has_words = _Listed(), array("q"), False
        try:
            for cut in checked_cuts(open_cuts(path)):
                found.add(cut)
                has_words = has_words or any((each.alignment or {}).get("word") for each in cut.supervisions)
                if any(map(words_are_stale, cut.supervisions)):
                    corrected.append(_hash_of_texts(cut))
        except DataError:
            return False
        is_known = np.isin(found._cuts, self._cuts)
        if not has_words:
            return bool(is_known.all() and np.isin(found._texts, self._texts).all())
        return bool(is_known.mean() >= 0.5 and np.isin(corrected, self._texts).all())


def _hash_of_fields(cut: Cut) -> int:
    """A cut that has other fields, as after an extraction, is other work."""
    return hash((cut.id, cut.has_features, *sorted(getattr(cut, "custom", None) or {})))


def _hash_of_texts(cut: Cut) -> int:
    return hash((cut.id, *(each.text for each in cut.supervisions)))


class _Journal:
    """The words found so far, kept in a file so that another run need not find them again.

    Each clip has a line, whose key covers the model, the audio, the transcript and the language. Only a hash of
    each key and the place of its line are kept in memory.
    """

    def __init__(self, path: Path, model: str) -> None:
        self._path, self._model = path, model
        keys, offsets, end = array("q"), array("q"), 0
        if path.exists():
            with path.open("rb+") as file:
                for line in file:
                    if line.endswith(b"\n"):  # A killed run can leave half a line.
                        keys.append(hash(line[2:26]))
                        offsets.append(end)
                        end += len(line)
                file.truncate(end)
        order = np.argsort(keys)
        self._keys, self._offsets = np.asarray(keys)[order], np.asarray(offsets)[order]

    def key(self, samples: np.ndarray, text: str, language: str | None) -> str:
        digest = hashlib.sha256(json.dumps([_JOURNAL_FORMAT, self._model, text, language]).encode())
        digest.update(samples.tobytes())
        return digest.hexdigest()[:24]

    def get(self, key: str) -> Alignment | None:
        first, last = (np.searchsorted(self._keys, hash(key.encode()), side) for side in ("left", "right"))
        for offset in self._offsets[first:last]:
            with self._path.open("rb") as file:
                file.seek(offset)
                try:
                    found, kinds = json.loads(file.readline())
                except (ValueError, TypeError):  # A power cut has garbled the line, so that clip is aligned again.
                    continue
            if found == key:
                return {kind: [AlignmentItem(*item) for item in items] for kind, items in kinds.items()}
        return None

    def add(self, key: str, alignment: Alignment) -> None:
        with self._path.open("a") as file:
            print(json.dumps([key, alignment]), file=file)
