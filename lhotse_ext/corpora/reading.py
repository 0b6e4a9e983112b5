"""Reading whatever the user calls a corpus."""

import logging
from pathlib import Path

from lhotse_ext.corpora.aishell import read_aishell
from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.entries import build_corpus
from lhotse_ext.corpora.layout import Source, find_sources
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.recordings import join_manifests
from lhotse_ext.corpora.sidecars import read_sidecars
from lhotse_ext.corpora.tables.reading import read_table
from lhotse_ext.errors import ConfigError, DataError, describe_rejections
from lhotse_ext.files import user_path
from lhotse_ext.store.manifests import open_cuts, open_shar

_log = logging.getLogger(__name__)


def read_corpus(path: str | Path, options: CorpusOptions | None = None) -> Corpus:
    """Read a corpus into CutSets, leaving out the rows that cannot be used.

    :param path: a corpus folder, a table or a Lhotse manifest. Cut manifests and Shar folders are opened
        lazily and passed through unchecked.
    :param options: overrides for what is otherwise inferred.
    :raises DataError: if the corpus is ambiguous or none of it is usable.
    :raises ConfigError: if ``path`` does not exist or an option does not fit the corpus.
    """
    path = user_path(path)
    return read_sources(path, find_sources(path), options or CorpusOptions())


def read_sources(path: Path, sources: list[Source], options: CorpusOptions) -> Corpus:
    """Read the sources that were found at ``path`` into one corpus."""
    corpus = Corpus()
    empty = []
    for source in sources:
        found = _read_source(source, options)
        corpus.parts |= found.parts
        corpus.rejected += found.rejected
        if not found.parts:
            empty.append(source)
    if not corpus.parts and corpus.rejected:
        raise DataError(f"Nothing in {path} is usable. {describe_rejections(corpus.rejected)}")
    if not corpus.parts:
        raise DataError(f"{sources[0].path} has no rows of data. Export or download it again.")
    for source in empty:
        _log.warning(f"{source.path} has no usable rows, so there is no {source.part} part.")
    return corpus


def _read_source(source: Source, options: CorpusOptions) -> Corpus:
    match source.kind:
        case "table":
            return build_corpus(read_table(source.path, options, source.part))
        case "sidecars":
            _refuse_unused(options, f"{source.path}, a folder with no table", used=("encoding",))
            return build_corpus(read_sidecars(source.path, options.encoding, source.part))
        case "aishell":
            _refuse_unused(options, f"AISHELL-1 in {source.path}", used=("encoding",))
            return build_corpus(read_aishell(source.path, options.encoding))
        case "recordings":
            _refuse_unused(options, f"the Lhotse manifest {source.path}", used=("audio_dir", "encoding"))
            return join_manifests(source.path, source.supervisions, options, source.part)
        case "cuts":
            _refuse_unused(options, f"the Lhotse cuts in {source.path}")
            return Corpus({source.part: open_cuts(source.path)})
        case "shar":
            _refuse_unused(options, f"the Shar folder {source.path}")
            return Corpus({source.part: open_shar(source.path)})


def _refuse_unused(options: CorpusOptions, corpus: str, *, used: tuple[str, ...] = ()) -> None:
    """Raise ConfigError if an option other than ``used`` is set: it would do nothing to ``corpus``."""
    for name, value in vars(options).items():
        if name not in used and value is not None and value != {}:
            flag = "--column" if name == "columns" else f"--{name.replace('_', '-')}"
            raise ConfigError(f"{flag} does not apply to {corpus}. Leave it out.")
