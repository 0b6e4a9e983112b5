"""Corpora that are Lhotse cuts already, and so are passed through unchecked."""

from collections.abc import Sequence
from pathlib import Path

from lhotse import CutSet

from lhotse_ext.corpora.folders import Folder
from lhotse_ext.corpora.reader import Reader
from lhotse_ext.errors import ConfigError
from lhotse_ext.store.folder import MANIFEST_NAME, cut_manifests
from lhotse_ext.store.manifests import SHARD, is_shar, manifest_kind, open_cuts, open_shar


class StoredCuts(Reader):
    """A reader that has no entries to give, because it can open its cuts."""

    options = ()

    def open(self) -> CutSet:
        """The cuts, which are read lazily."""
        raise NotImplementedError


class CutManifest(StoredCuts):
    """Cut manifests, which the store finds as it does for every other command."""

    layout = "Lhotse cuts, such as cuts_train.jsonl.gz"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        if not any(MANIFEST_NAME.fullmatch(path.name) for path in folder.files):
            return []  # This saves listing a folder of millions of clips once more.
        return [cls(path, part) for part, path in cut_manifests(folder.path).items()]

    @classmethod
    def for_file(cls, path: Path) -> Sequence[Reader]:
        if manifest_kind(path) != "cuts":
            return []
        if SHARD.fullmatch(path.name) and any(path.parent.glob("recording.*.tar")):
            raise ConfigError(f"{path} is one shard of a Shar folder and has no audio itself. Give the folder.")
        return [cls(path)]

    def open(self) -> CutSet:
        return open_cuts(self.path)


class SharFolder(StoredCuts):
    """Lhotse's own tar shards."""

    layout = "a Lhotse Shar folder"

    @classmethod
    def in_folder(cls, folder: Folder) -> Sequence[Reader]:
        return [cls(folder.path)] if is_shar(path.name for path in folder.files) else []

    def open(self) -> CutSet:
        return open_shar(self.path)
