"""``score``: how far what Whisper hears in a corpus is from the corpus's text."""

import heapq
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from lhotse import CutSet
from lhotse.cut import Cut
from tqdm import tqdm

from lhotse_ext.analysis.redaction import audio_error, without_secrets
from lhotse_ext.analysis.report import check_report_path, write_report
from lhotse_ext.audio.commands import allow_commands, commands_allowed, refuse_commands
from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.corpora import Corpus, CorpusOptions, read_corpus
from lhotse_ext.errors import ConfigError, DataError, Rejection, describe_rejections
from lhotse_ext.faults.transcripts import optional_transcript, transcribed
from lhotse_ext.files import user_path
from lhotse_ext.store.manifests import checked_cuts
from lhotse_ext.store.parts import split_of
from lhotse_ext.text.languages import known_language
from lhotse_ext.transcription import DEFAULT_MODEL, ErrorCounts, Transcriber
from lhotse_ext.transcription.errors import count_errors

_FORMAT = 1
_WINDOW_SECONDS = Transcriber.max_samples / Transcriber.sampling_rate


@dataclass(frozen=True)
class ScoredClip:
    """A clip's text, what Whisper heard, and the errors between the two."""

    id: str
    part: str
    reference: str
    hypothesis: str
    language: str
    errors: ErrorCounts

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "errors"} | _rates(self.errors)


@dataclass
class PartScore:
    """One part's errors. Its ``clips`` are those that were scored, those without text, and the unreadable ones."""

    errors: ErrorCounts = field(default_factory=ErrorCounts)
    scored: int = 0
    without_text: int = 0
    unreadable: int = 0

    @property
    def clips(self) -> int:
        return self.scored + self.without_text + self.unreadable

    def to_dict(self) -> dict[str, Any]:
        counts = {name: getattr(self, name) for name in ("clips", "scored", "without_text", "unreadable")}
        return _rates(self.errors) | ({} if self.scored else {"wer": None, "cer": None}) | counts


@dataclass
class Score:
    """The result of :func:`score`.

    :ivar parts: by name, which is ``""`` for a corpus of one part.
    :ivar worst: the clips with the highest word error rates, the worst first.
    :ivar unreadable: the clips and rows that could not be scored, with the causes. They are in no rate.
    :ivar languages: how many clips were transcribed in each language.
    """

    parts: dict[str, PartScore] = field(default_factory=dict)
    worst: list[ScoredClip] = field(default_factory=list)
    unreadable: list[Rejection] = field(default_factory=list)
    languages: Counter[str] = field(default_factory=Counter)

    @property
    def total(self) -> PartScore:
        """All the parts together, with the unreadable rows whose part is not known."""
        parts = self.parts.values()
        errors = sum((part.errors for part in parts), ErrorCounts())
        scored, without_text = sum(part.scored for part in parts), sum(part.without_text for part in parts)
        return PartScore(errors, scored, without_text, len(self.unreadable))

    @property
    def wer(self) -> float:
        """The word error rate of all the parts, as a fraction."""
        return self.total.errors.wer

    @property
    def cer(self) -> float:
        """The character error rate of all the parts, as a fraction."""
        return self.total.errors.cer

    def to_dict(self) -> dict[str, Any]:
        """What ``score --json`` writes."""
        return {
            "format": _FORMAT,
            **self.total.to_dict(),
            "languages": dict(self.languages.most_common()),
            "parts": {name: part.to_dict() for name, part in self.parts.items()},
            "worst": [clip.to_dict() for clip in self.worst],
            "unreadable_clips": without_secrets([each.to_dict() for each in self.unreadable]),
        }

    def write_json(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write :meth:`to_dict` to a file. Without ``overwrite`` it replaces nothing but an earlier report."""
        check_report_path(user_path(path), overwrite)
        write_report(user_path(path), json.dumps(self.to_dict(), indent=2) + "\n")

    def reject(self, rejection: Rejection) -> None:
        """Count a clip as unreadable."""
        self.unreadable.append(rejection)
        if part := self.parts.get(rejection.part or "") or self.parts.get(""):
            part.unreadable += 1


def score(
    corpus: str | os.PathLike[str] | Corpus | Mapping[str, CutSet] | Iterable[Cut],
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    language: str | None = None,
    parts: Sequence[str] = (),
    worst: int = 10,
    device: str = "auto",
    precision: str = "auto",
    options: CorpusOptions | None = None,
    progress: bool = True,
) -> Score:
    """Transcribe a corpus with Whisper, and compare the result with the corpus's text.

    Both texts go through openai-whisper's normaliser for their language. In scripts without spaces, each character
    counts as a word. A cut of over 30 s is scored supervision by supervision, and a supervision of over 30 s is heard
    in pieces that end in pauses.

    :param corpus: whatever :func:`prepare` reads, a dataset's folder, or cuts, which may be given by part.
    :param model: a hub name, a transformers folder or an openai-whisper ``.pt`` file.
    :param language: by default each clip's own, or else the one that a fine-tuned model records. Whisper detects it
        if there is none, or with ``"auto"``.
    :param parts: the names of the parts to score; by default all.
    :param worst: how many of the worst clips to keep.
    :param precision: as for :class:`WhisperExtractorConfig`.
    :param options: how to read a corpus that is given as a path.
    :raises DataError: no clip has both a text and audio that can be read.
    :raises ConfigError: the model lacks a clip's language, or a part does not exist.
    """
    with allow_commands(commands_allowed() or bool(options and options.run_commands)):
        chosen = _chosen(_as_corpus(corpus, options), parts)
        result = Score({name: PartScore() for name in chosen.parts})
        if "" not in (splits := {*chosen.parts, *map(split_of, chosen.parts)}):  # A part may have lost all its rows.
            result.parts |= {
                each.part: PartScore() for each in chosen.rejected if each.part and each.part not in splits
            }
        for rejection in chosen.rejected:
            result.reject(rejection)
        count, languages = _survey(chosen, language)
        transcriber = Transcriber(model, language, device, precision, stop_loops=False)
        for each, cut_id in languages.items():
            try:
                transcriber.language_code(each)
            except ConfigError as error:
                raise ConfigError(f"Cut {cut_id!r} cannot be scored. {error}") from error

        cuts = ((name, cut) for name, part in chosen.parts.items() for cut in checked_cuts(part))
        shown = tqdm(cuts, "Scoring", unit=" cuts", total=count, disable=None if progress else True)
        clips = (clip for name, cut in shown for clip in _read(name, cut, language, result))
        while batch := _next_batch(clips, transcriber.batch_size):
            _add(result, _scored(batch, transcriber), worst)
    if not result.total.scored:
        raise DataError(f"No clip could be scored. {without_secrets(describe_rejections(result.unreadable))}")
    return result


class _Clip(NamedTuple):
    id: str
    part: str
    reference: str
    language: str | None
    samples: np.ndarray


def _as_corpus(corpus: Any, options: CorpusOptions | None) -> Corpus:
    if isinstance(corpus, str | os.PathLike):
        return read_corpus(os.fspath(corpus), options)
    if isinstance(corpus, Corpus):
        return corpus
    parts = corpus if isinstance(corpus, Mapping) else {"": corpus}
    return Corpus({name: _rereadable(cuts) for name, cuts in parts.items()})


def _rereadable(cuts: Iterable[Cut]) -> CutSet:
    return cuts if isinstance(cuts, CutSet) and not isinstance(cuts.data, Iterator) else CutSet(list(cuts))


def _chosen(corpus: Corpus, names: Sequence[str]) -> Corpus:
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in corpus.parts]:
        known = f"It has {', '.join(corpus.parts)}" if any(corpus.parts) else "It has only one, so leave --part out"
        raise ConfigError(f"The corpus has no part {unknown[0]!r}. {known}.")
    if not names:
        return corpus
    places = {None, *names, *map(split_of, names)}  # A row's part may be unknown, and a pair has only a split.
    rejected = [each for each in corpus.rejected if each.part in places or "" in places]
    return Corpus({name: corpus.parts[name] for name in names}, rejected)


def _survey(corpus: Corpus, language: str | None) -> tuple[int, dict[str, str]]:
    """The number of cuts, and a cut for each of their own languages. It refuses what would end the run later."""
    count, has_text, languages = 0, False, dict[str, str]()
    for cut in (cut for part in corpus.parts.values() for cut in checked_cuts(part)):
        count += 1
        for supervision in (each for each in cut.supervisions if each.text):
            refuse_commands(cut)
            has_text = True
            if supervision.language and not language:
                languages.setdefault(supervision.language, cut.id)
    if not has_text:
        raise DataError("No clip has a transcript to compare with. To write transcripts, use lhotse-ext segment.")
    return count, languages


def _read(part: str, cut: Cut, language: str | None, result: Score) -> Iterator[_Clip]:
    """The cut's clips with their audio. Those that cannot be scored are counted in ``result``."""
    try:
        spoken = transcribed(cut)
    except DataError as error:
        result.reject(Rejection(cut.id, str(error), part or None))
        return
    if not spoken:
        result.parts[part].without_text += 1
        return
    for clip in _stretches(cut) if cut.duration > _WINDOW_SECONDS else [cut]:
        try:
            reference = optional_transcript(clip)
            samples = read_cut(clip, [Transcriber.sampling_rate])[Transcriber.sampling_rate]
        except DataError as error:
            result.reject(Rejection(clip.id, audio_error(clip, error), part or None))
            continue
        own = {known_language(each.language) for each in transcribed(clip)}
        yield _Clip(clip.id, part, reference, own.pop() if len(own) == 1 and not language else None, samples)


def _stretches(cut: Cut) -> Iterator[Cut]:
    """A cut for each transcribed supervision, so that the speech between them counts as no error."""
    spoken = transcribed(cut)
    for supervision in spoken:
        alone = cut.filter_supervisions(partial(eq, supervision))
        start, end = max(supervision.start, 0), min(supervision.end, cut.duration)
        clip = alone.truncate(offset=start, duration=end - start) if start < end else alone
        if isinstance(getattr(clip, "channel", None), list):  # Listen only to the speaker's own channels.
            clip = clip.with_channels(supervision.channel)
        yield clip.with_id(cut.id if len(spoken) == 1 else supervision.id)


def _next_batch(clips: Iterator[_Clip], size: int) -> list[_Clip]:
    batch, windows = [], 0
    for clip in islice(clips, size):
        batch.append(clip)
        if (windows := windows + math.ceil(len(clip.samples) / Transcriber.max_samples)) >= size:
            break
    return batch


def _scored(clips: Sequence[_Clip], transcriber: Transcriber) -> Iterator[ScoredClip]:
    heard = transcriber.transcribe_long([clip.samples for clip in clips], [clip.language for clip in clips])
    for clip, (text, language) in zip(clips, heard, strict=True):
        errors = count_errors(clip.reference, text, language)
        yield ScoredClip(clip.id, clip.part, clip.reference, text, language, errors)


def _add(result: Score, clips: Iterable[ScoredClip], worst: int) -> None:
    for clip in clips:
        result.parts[clip.part].errors += clip.errors
        result.parts[clip.part].scored += 1
        result.languages[clip.language] += 1
        if clip.errors.word_errors:
            result.worst.append(clip)
    result.worst = heapq.nlargest(worst, result.worst, key=lambda clip: (clip.errors.wer, clip.errors.word_errors))


def _rates(errors: ErrorCounts) -> dict[str, Any]:
    return {"wer": errors.wer, "cer": errors.cer} | asdict(errors)
