"""``segment``, and the story of one rank of a job.

1. List the recordings, each with its text and turns (:mod:`.sources`). Every rank works out the same division of them.
2. Segment those of my share that are not finished (:mod:`.worker`), under one of extraction's launchers.
3. If every recording has its outcome now (:mod:`.outcomes`), write the manifests (:mod:`.joining`).
"""

import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from lhotse import CutSet
from xxhash import xxh3_128_hexdigest

from lhotse_ext.audio.commands import refuse_commands
from lhotse_ext.corpora import Corpus, CorpusOptions
from lhotse_ext.corpora.preparing import staged_corpus
from lhotse_ext.errors import ConfigError, DataError, Rejection, read_rejection_list
from lhotse_ext.extraction.api import Options
from lhotse_ext.extraction.cut_list import CutList, owners
from lhotse_ext.extraction.launchers import Workers, result_of, workers_for
from lhotse_ext.extraction.progress import Progress
from lhotse_ext.files import refuse_to_replace, user_path, writing_in
from lhotse_ext.segmentation.joining import Join, Summary
from lhotse_ext.segmentation.outcomes import FORMAT, Outcome, outcomes_folder
from lhotse_ext.segmentation.pauses import STEPS_PER_SECOND
from lhotse_ext.segmentation.sources import Source
from lhotse_ext.segmentation.worker import Segmenter, Settings
from lhotse_ext.store.folder import refuse_other_manifests, rejections_path, written_manifests
from lhotse_ext.store.keys import stamp_of
from lhotse_ext.store.manifests import as_cut
from lhotse_ext.store.parts import paired_parts
from lhotse_ext.terminal import echo
from lhotse_ext.transcription import DEFAULT_MODEL

_Input: TypeAlias = str | os.PathLike[str] | CutSet | Mapping[str, CutSet]
_POLL_SECONDS = 5


def segment(
    corpus: _Input,
    output_dir: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    language: str | None = None,
    min_duration: float = 1.0,
    max_duration: float = 20.0,
    device: str = "auto",
    precision: str = "auto",
    options: CorpusOptions | None = None,
    num_jobs: int = 1,
    executor: Any = None,
    rank: int | None = None,
    world_size: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Any:
    """Divide long recordings into clips with text, which point into them, and write those to ``output_dir``.

    A recording that has a text, of any length, gives only clips that say exactly a stretch of it. For any other,
    Whisper writes the text. Speakers come from an RTTM file beside the recording, from subtitles or from the corpus;
    they are not told apart by their voices. Calling it again does only what is missing, and keeps the manifest's edits.

    Each cut's ``custom`` has Whisper's ``mean_log_probability`` and ``lowest_log_probability`` for the clip's words,
    and the ``no_speech_probability``, ``compression_ratio`` and ``language_probability`` of the half minute around it.

    :param corpus: whatever :func:`prepare` reads, one audio file, a CutSet, or CutSets by part.
    :param model: a Whisper model, as a hub name, a transformers folder or an openai-whisper ``.pt`` file.
    :param language: a code or a name. By default it is the corpus's, or else is detected.
    :param min_duration: in seconds, like ``max_duration``. Both include the silence at a clip's edges.
    :param precision: as for :class:`WhisperExtractorConfig`.
    :param options: overrides for what is inferred of the corpus. ``columns={"text": None}`` ignores its texts.
    :param num_jobs: as for :func:`extract`, like ``executor``, ``rank``, ``world_size`` and ``progress``. Each
        recording goes to one worker.
    :param overwrite: replace manifests in ``output_dir`` that ``segment`` did not write.
    :return: the clips, lazily read: a CutSet, or CutSets by part if the corpus has parts. None on a rank that finishes
        while others are still at work.
    :raises DataError: no clip could be kept, or ``output_dir`` cannot be written to.
    :raises ConfigError: a model cannot be loaded, or an argument is wrong.
    """
    settings = Settings(os.fspath(model), language, min_duration, max_duration, device, precision)
    how = Options(
        num_jobs=num_jobs, executor=executor, rank=rank, world_size=world_size, overwrite=overwrite, progress=progress
    )
    summary = launch(corpus, output_dir, settings, options, how)
    if progress:
        echo(summary, err=True)
    parts = {part: CutSet.from_jsonl_lazy(path) for part, (path, _) in summary.manifests.items()}
    return parts[""] if list(parts) == [""] and not isinstance(corpus, Mapping) else parts or None


def launch(
    corpus: _Input, output_dir: str | os.PathLike[str], settings: Settings, options: CorpusOptions | None, how: Options
) -> Summary:
    """:func:`segment` for the command: it returns the summary."""
    folder, rank, segmenter = user_path(output_dir).resolve(), how.find_rank(), Segmenter(settings)
    is_ours = outcomes_folder(folder).is_dir()
    refuse_to_replace(sorted(written_manifests(folder)), lambda _: is_ours, how.overwrite)
    refuse_to_replace([rejections_path(folder)], lambda path: read_rejection_list(path) is not None, how.overwrite)
    with ExitStack() as stack:
        given = stack.enter_context(_opened(corpus, options, folder))
        cuts = CutList(given.parts, stack)
        _check_parts(cuts, folder)
        uses_gpu = settings.device != "cpu"
        workers = stack.enter_context(workers_for(segmenter, how.num_jobs, how.executor, rank, uses_gpu))
        job = _Job(cuts, folder, settings, workers.ask("weights") if workers else segmenter.weights(), given.rejected)
        owner_of_cut, summary = owners(cuts.durations, rank.world_size), Summary(folder, len(cuts))
        with writing_in(outcomes_folder(folder)):
            job.work_on(owner_of_cut == rank.rank, workers or segmenter, summary, how.progress and rank.rank == 0)
            summary.waiting_for = sorted(set(owner_of_cut[job.unsettled()].tolist()))
            if not summary.waiting_for:
                job.join(summary)
    return summary


@contextmanager
def _opened(corpus: _Input, options: CorpusOptions | None, folder: Path) -> Iterator[Corpus]:
    if isinstance(corpus, str | os.PathLike):
        with staged_corpus(Path(corpus), options, folder, whole_recordings=True) as staged:
            yield staged
        return
    parts = dict(corpus) if isinstance(corpus, Mapping) else {"": corpus}
    for part, cuts in parts.items():
        if not isinstance(cuts, CutSet) or not re.fullmatch(r"[\w.-]*", part):
            raise ConfigError("corpus must be a path, a CutSet, or CutSets under names that can be part of a file's.")
    if options:
        raise ConfigError("options say how to read a corpus, and do not apply to a CutSet. Leave them out.")
    yield Corpus(parts)


def _check_parts(cuts: CutList, folder: Path) -> None:
    if paired_parts(cuts.numbers):
        raise ConfigError("The corpus holds pairs, which clips would tear apart. Give the audio of one side.")
    for manifest in cuts.manifests.values():
        if manifest.resolve() in written_manifests(folder):
            raise ConfigError(f"{manifest} would be both read and written. Choose another output folder.")
    refuse_other_manifests(folder, cuts.numbers)


class _Job:
    """A corpus's recordings, each with the file that holds its outcome.

    :param weights: what tells the model from others.
    """

    def __init__(
        self, cuts: CutList, folder: Path, settings: Settings, weights: str, rejected: Sequence[Rejection]
    ) -> None:
        self._cuts, self._folder, self._weights, self._rejected = cuts, folder, weights, list(rejected)
        self._keys: dict[int, str] = {}  # By the cut's number. A cut that is rejected has none.
        self._stamps: dict[int, str] = {}
        self._finished_before: set[int] = set()  # Those of this rank that needed no work.
        self._with_turns = 0
        for part in cuts.numbers:
            for number, cut in cuts.read(as_cut, cuts.everything(), part):
                refuse_commands(cut)
                try:
                    source = Source.of(cut)
                except DataError as error:
                    self._rejected.append(Rejection(cut.id, str(error), part or None))
                    continue
                told = (part, cut.id, float(cut.start), float(cut.duration), source.text, source.language, source.turns)
                asked = (FORMAT, weights, float(settings.min_duration), float(settings.max_duration), settings.language)
                self._keys[number] = xxh3_128_hexdigest(ascii(told + asked).encode())
                self._stamps[number] = stamp_of(cut, folder, time.time_ns()).key
                self._with_turns += bool(source.turns)

    def work_on(self, share: np.ndarray, workers: Workers | Segmenter, summary: Summary, show_progress: bool) -> None:
        """Finish the recordings that the mask ``share`` selects."""
        done: dict[int, float] = {}  # The seconds of each unfinished recording that are behind it.
        for number, outcome in self._restamped(share):
            if outcome.is_finished:
                self._finished_before.add(number)
            else:
                done[number] = outcome.steps / STEPS_PER_SECOND
        summary.new, summary.new_seconds = len(done), float(self._cuts.durations[list(done)].sum()) - sum(done.values())
        began = time.monotonic()
        with closing(Progress(summary.new_seconds, show_progress and bool(done))) as progress:

            def reach(number: int, seconds: float) -> None:
                progress.advance(max(0, seconds - done[number]))
                done[number] = max(seconds, done[number])

            if isinstance(workers, Workers):
                self._hand_out(self._sources(list(done)), workers, reach)
            else:
                for number, source in self._sources(list(done)):
                    workers.run(source, self._path(number), self._stamps[number], self._weights, partial(reach, number))
                    reach(number, source.cut.duration)
        summary.elapsed = time.monotonic() - began

    def unsettled(self) -> list[int]:
        """The numbers of the recordings that some rank has yet to deal with."""
        waiting, changed = [], []
        for number in self._keys.keys() - self._finished_before:
            if not (outcome := self._outcome(number)).is_settled:
                waiting.append(number)
            elif outcome.stamp != self._stamps[number]:
                changed.append(number)
        # Another rank may have had its own copy of the audio, or an earlier recording of that name.
        sources = self._sources([] if waiting else changed)
        return waiting + [number for number, source in sources if not self._valid(number, source).is_settled]

    def join(self, summary: Summary) -> None:
        join = Join(summary, self._rejected, self._with_turns > 1)
        for part, numbers in self._cuts.numbers.items():
            sources = self._sources([number for number in numbers if number in self._keys])
            join.add_part(part, ((source, self._outcome(number)) for number, source in sources))
        join.finish()

    def _hand_out(
        self, sources: Iterator[tuple[int, Source]], workers: Workers, reach: Callable[[int, float], None]
    ) -> None:
        running: dict[Future[None], int] = {}
        try:
            while True:
                # One more than there are workers, so that none waits.
                for number, source in islice(sources, max(0, workers.count() + 1 - len(running))):
                    task = workers.submit("run", source, self._path(number), self._stamps[number], self._weights)
                    running[task] = number
                if not running:
                    return
                for future in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                    result_of(future)
                    reach(running[future], self._cuts.durations[running.pop(future)])
                for number in running.values():
                    reach(number, self._outcome(number).steps / STEPS_PER_SECOND)
        finally:
            for future in running:
                future.cancel()

    def _restamped(self, share: np.ndarray) -> Iterator[tuple[int, Outcome]]:
        """The outcomes that the mask selects. Where a recording's files have changed, its outcome is renewed."""
        changed = []
        for number in filter(share.__getitem__, self._keys):
            if (outcome := self._outcome(number)).stamp in ("", self._stamps[number]):
                yield number, outcome
            else:
                changed.append(number)
        for number, source in self._sources(changed):
            outcome = self._valid(number, source)
            outcome.stamp = self._stamps[number]
            outcome.write(self._path(number))
            yield number, outcome

    def _valid(self, number: int, source: Source) -> Outcome:
        """A recording's outcome if its samples are still the same, and otherwise an empty one."""
        outcome = self._outcome(number)
        return outcome if source.still_has(outcome.spans) else Outcome(FORMAT)

    def _sources(self, numbers: list[int]) -> Iterator[tuple[int, Source]]:
        mask = ~self._cuts.everything()
        mask[numbers] = True
        return ((number, Source.of(cut)) for number, cut in self._cuts.read(as_cut, mask))

    def _path(self, number: int) -> Path:
        return outcomes_folder(self._folder) / f"{self._keys[number]}.gz"

    def _outcome(self, number: int) -> Outcome:
        return Outcome.read(self._path(number))
