"""Reading the argument CUTS of the commands that go through cuts one by one."""

from collections.abc import Iterator
from pathlib import Path

import click
from lhotse.cut import Cut

from lhotse_ext.cli.corpus_options import print_rejections
from lhotse_ext.corpora import read_corpus
from lhotse_ext.errors import ConfigError
from lhotse_ext.store.manifests import checked_cuts

EXISTING = click.Path(exists=True, path_type=Path)


def read_part(path: Path, preferred: str | None = None) -> Iterator[Cut]:
    """The cuts of a manifest, or of a folder that has one part or else the part ``preferred``."""
    corpus = read_corpus(path)
    print_rejections(corpus.rejected)
    if len(corpus.parts) > 1 and preferred not in corpus.parts:
        raise ConfigError(f"{path} has the parts {', '.join(corpus.parts)}. Give the manifest of one of them.")
    return checked_cuts(corpus.parts.get(preferred or "", next(iter(corpus.parts.values()))))
