"""Corpora as people keep and publish them, read into cuts.

``finding`` picks a reader for each part from the list in ``layouts``. A reader streams ``entries``, which say where
each clip is and what is said there. ``building`` checks them against the audio and makes the cuts, as JSON rows.
``preparing`` writes those rows to manifests, and ``reading`` gives them as CutSets.
"""

from lhotse_ext.corpora.corpus import Corpus
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.preparing import prepare
from lhotse_ext.corpora.reading import read_corpus

__all__ = ["Corpus", "CorpusOptions", "prepare", "read_corpus"]
