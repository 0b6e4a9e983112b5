"""What the ``generate.py`` that listen share: reading one audio file or any corpus, and judging the answers."""

import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

import soundfile
from lhotse import Recording
from lhotse.cut import Cut

from lhotse_ext.audio.cut_audio import read_cut, read_file
from lhotse_ext.corpora import CorpusOptions
from lhotse_ext.corpora.names import has_audio_suffix
from lhotse_ext.corpora.preparing import staged_corpus
from lhotse_ext.errors import ConfigError, DataError, describe_rejections
from lhotse_ext.files import refuse_to_replace, user_path, write_jsonl, writing_in
from lhotse_ext.store.manifests import checked_cuts
from lhotse_ext.store.parts import partner_of, side_of, split_of
from lhotse_ext.terminal import echo

_SHOWN = 5


def input_batches(
    source: str, batch_size: int, part: str | None = None, options: CorpusOptions | None = None
) -> Iterator[tuple[list[Cut], list[Cut | None]]]:
    """Each batch of cuts to answer, and beside each cut the answer that a corpus of pairs has for it, or else None.

    The rows of a corpus that are rejected, and the cuts whose audio cannot be read, are named and left out.

    :param source: an audio file, or anything that :func:`lhotse_ext.prepare` reads.
    :param part: the split to answer, if there are several.
    """
    if has_audio_suffix(source):
        yield [_cut_of(user_path(source))], [None]
        return
    with tempfile.TemporaryDirectory() as copies, staged_corpus(source, options, Path(copies)) as corpus:
        if corpus.rejected:
            echo(describe_rejections(corpus.rejected))
        splits = {split_of(name): name for name in corpus.parts if side_of(name) != "target"}
        chosen = next(iter(splits)) if part is None and len(splits) == 1 else part or ""
        if chosen not in splits or (part is None and len(splits) > 1):
            raise ConfigError(f"Set part to one that {source} has: {', '.join(repr(name) for name in splits)}.")
        cuts = iter(checked_cuts(corpus.parts[splits[chosen]]))
        partner = partner_of(splits[chosen])
        answers: Iterator[Cut] = iter(checked_cuts(corpus.parts[partner]) if partner in corpus.parts else ())
        is_empty = True
        while batch := list(islice(cuts, batch_size)):
            given = {answer.id: answer for answer in islice(answers, len(batch))}
            if batch := list(filter(_is_readable, batch)):
                is_empty = False
                yield batch, [given.get(cut.id) for cut in batch]
    if is_empty:
        raise DataError(f"{source} has no audio that can be read. Set input to a corpus that has.")


@dataclass(frozen=True)
class Answer:
    """What a model has answered.

    :param expected: the corpus's own answer, if it has one.
    :param finished: whether the model ended it, and not the limit on its length.
    """

    id: str
    text: str
    expected: str | None
    finished: bool


class AnswerTally:
    """Prints the first few answers, and counts those that equal the expected one but for case and a last full stop."""

    def __init__(self) -> None:
        self.count = self.judged = self.right = self.unfinished = 0

    def add(self, answer: Answer) -> Answer:
        """Count ``answer``, and give it back."""
        if self.count < _SHOWN:
            echo(f"{answer.id}: {answer.text}")
        self.count += 1
        self.unfinished += not answer.finished
        if answer.expected:
            self.judged += 1
            self.right += _words(answer.text) == _words(answer.expected)
        return answer

    def __str__(self) -> str:
        sentences = [f"Answered {self.count:,}."]
        if self.judged:
            sentences.append(f"{self.right:,} of {self.judged:,} ({self.right / self.judged:.1%}) are as expected.")
        if self.unfinished:
            sentences.append(f"{self.unfinished:,} broke off at the limit on their length.")
        return " ".join(sentences)


def write_answers(output: Path, answers: Iterable[Answer], *, overwrite: bool = False) -> None:
    """Write a line of JSON for each answer, and print their :class:`AnswerTally`.

    :param answers: a generator, as ``output`` is checked first.
    :param overwrite: also replace a file that was not written this way.
    """
    output, tally = user_path(output), AnswerTally()
    if output.suffix != ".jsonl":
        raise ConfigError(f"output must be a .jsonl file, not {output}.")
    refuse_to_replace([output], _lists_answers, overwrite)
    with writing_in(output.parent):
        write_jsonl(output, (asdict(tally.add(answer)) for answer in answers))
    echo(f"{tally} Wrote {output}.")


def _words(text: str) -> list[str]:
    return text.casefold().strip().removesuffix(".").split()


def _lists_answers(path: Path) -> bool:
    with path.open("rb") as rows, suppress(ValueError, TypeError):
        return all(Answer(**json.loads(row)) for row in rows)
    return False


def _is_readable(cut: Cut) -> bool:
    try:
        read_cut(cut, ())
    except DataError as error:
        echo(f"{cut.id} is not answered. {error}", err=True)
        return False
    return True


def _cut_of(path: Path) -> Cut:
    """The file is decoded here, so that it may be in any format that a corpus may."""
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. Set input to an audio file or a corpus.")
    content = io.BytesIO()
    soundfile.write(content, *read_file(str(path)), "FLOAT", format="WAV")
    return Recording.from_bytes(content.getvalue(), path.stem).to_cut()
