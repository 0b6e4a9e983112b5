"""Corpora as people keep them, read into CutSets.

``reading`` picks a reader. ``layout`` finds a folder's files. Lhotse's own go through ``manifests`` or
``recordings``, and audio with text files beside it through ``sidecars``. A table passes through ``lines``,
then ``delimited`` or ``jsonrows``, then ``columns`` and ``tables``. Tables and sidecars both end in
``entries``, which makes the cuts.
"""

from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.preparing import prepare
from lhotse_ext.corpora.reading import read_corpus

__all__ = ["Corpus", "CorpusOptions", "prepare", "read_corpus"]
