"""``prepare``: a corpus becomes cut manifests on disk."""

from pathlib import Path

from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.layout import Source, find_sources
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.reading import read_sources
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path, write_jsonl, writing_in
from lhotse_ext.store.folder import manifest_path, refuse_other_manifests
from lhotse_ext.store.manifests import checked_cuts


def prepare(corpus: str | Path, output_dir: str | Path, *, options: CorpusOptions | None = None) -> Corpus:
    """Turn a corpus into Lhotse cut manifests.

    Writes ``cuts.jsonl.gz``, or ``cuts_<part>.jsonl.gz`` for each part, and ``rejected.jsonl`` with the id of
    each row that was left out and the reason. Each file is replaced whole or not at all.

    Example::

        >>> corpus = prepare("LJSpeech-1.1", "data/ljspeech")
        >>> cuts = corpus.parts[""]

    :param corpus: a corpus folder, a table or a Lhotse manifest.
    :param output_dir: where to write; created if needed.
    :param options: overrides for what is otherwise inferred.
    :return: the cuts by part, and the rejections.
    :raises DataError: if the corpus is ambiguous, none of it is usable, or writing fails.
    :raises ConfigError: if a path or an option is wrong.
    """
    path, output_dir = user_path(corpus), user_path(output_dir)
    sources = find_sources(path)
    _check_call(sources, output_dir)
    result = read_sources(path, sources, options or CorpusOptions())
    refuse_other_manifests(output_dir, result.parts)
    with writing_in(output_dir):
        for part, cuts in result.parts.items():
            write_jsonl(manifest_path(output_dir, part), (cut.to_dict() for cut in checked_cuts(cuts)))
        write_jsonl(output_dir / "rejected.jsonl", (each.to_dict() for each in result.rejected))
    return result


def _check_call(sources: list[Source], output_dir: Path) -> None:
    if output_dir.exists() and not output_dir.is_dir():
        raise ConfigError(f"{output_dir} is a file. Give a folder to write to.")
    for source in sources:
        if source.kind == "shar":
            raise ConfigError(f"{source.path} is a Shar folder and needs no preparing. Give it to extract.")
        if source.kind == "cuts" and source.path.parent.resolve() == output_dir.resolve():
            raise ConfigError(
                f"{source.path} would be both read and written. Choose another output folder, or to "
                "prepare the corpus afresh, remove that file."
            )
