"""What every layout's reader provides, and what it is given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import platformdirs

from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.options import CorpusOptions
from lhotse_ext.corpora.records import ReadyCut, Record
from lhotse_ext.errors import Rejection
from lhotse_ext.store.folder import copied_audio_folder


@dataclass(frozen=True)
class Context:
    """What a reader is told about the call."""

    options: CorpusOptions
    #: Where audio may be copied if it cannot be read in place. It may not exist yet, and is None if there is none.
    output_dir: Path | None = None
    #: Adds a number of records to the total of the progress bar. A reader that cannot count ahead never calls it.
    expect: Callable[[int], None] = lambda count: None
    #: Is told the name of a corpus's only split, and says whether its part is ``""`` in place of that.
    drops_name: Callable[[str], bool] = lambda split: True
    #: Whether the corpus is read in order to be segmented. A file's text may then be missing, or be a whole book.
    whole_recordings: bool = False

    @property
    def copies_folder(self) -> Path:
        """Where decoded copies go: among the output's audio, or without an output in the user's cache."""
        folder = self.output_dir or platformdirs.user_cache_path("lhotse-ext") / "corpora"
        return copied_audio_folder(folder.resolve())


@dataclass(frozen=True)
class Reader:
    """Reads one part of a corpus, or several if its records name splits or have two sides.

    Each layout has a subclass, which recognises the layout and is listed in :mod:`lhotse_ext.corpora.layouts`.
    """

    #: The file or folder to read.
    path: Path
    #: The part that its name or its place puts it in. This overrides the splits of its records.
    part: str = ""

    #: The layout in a few words, for messages.
    layout: ClassVar[str]
    #: The fields of :class:`CorpusOptions` that it obeys. Setting another one is an error.
    options: ClassVar[tuple[str, ...]] = ("encoding",)

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence["Reader"]:
        """A reader for each part, if ``folder`` has this layout."""
        return []

    @classmethod
    def for_file(cls, path: Path) -> Sequence["Reader"]:
        """The readers for a file that the user gave, if it belongs to this layout."""
        return []

    def records(self, context: Context) -> Iterator[Record | ReadyCut | Rejection]:
        """Each row in turn, as often as it is called. :class:`DataError` is for a fault that spoils them all."""
        raise NotImplementedError
