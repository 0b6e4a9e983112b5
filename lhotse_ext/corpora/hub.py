"""From the name that a user gives a corpus to a path on this machine. A hub dataset is downloaded."""

import re
from pathlib import Path

from lhotse_ext.corpora.packed.cards import choose_subset, read_card
from lhotse_ext.errors import ConfigError
from lhotse_ext.files import user_path

# ``Path`` folds the two slashes into one.
_ON_THE_HUB = re.compile(r"hf:[/\\]+(.*)", re.DOTALL)
_DATASET = re.compile(r"datasets/(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/\w+/\w+|[^/]+))?(?:/(?P<inner>.*))?")


def local_corpus(corpus: str | Path, subset: str | None = None) -> Path:
    """The file or folder that ``corpus`` stands for.

    :param corpus: a path, or ``hf://datasets/OWNER/NAME``, which ``@REVISION`` and a file or folder may follow.
    :param subset: which of a hub dataset's configs to download, if it has several.
    :raises ConfigError: the hub does not give the dataset, and its cache does not have it.
    """
    if not (address := _ON_THE_HUB.fullmatch(str(corpus))):
        return user_path(corpus)
    dataset = _DATASET.fullmatch(address[1].replace("\\", "/").rstrip("/"))
    if not dataset or ".." in dataset[0].split("/"):
        raise ConfigError(f"hf://{address[1]} does not name a dataset. Write hf://datasets/OWNER/NAME.")
    name, revision = dataset["name"], dataset["revision"]
    if inner := dataset["inner"]:
        path = _download(name, revision, [inner, f"{inner}/*"]) / inner
        if not path.exists():
            raise ConfigError(
                f"The dataset {name} has no {inner} on the hub or, if that is out of reach, in its cache."
            )
        return path
    subsets = read_card(_download(name, revision, ["README.md"]) / "README.md")
    if len(subsets) < 2:
        return _download(name, revision, None)
    # Each of the others may take terabytes. The hub's patterns have no "**", but their "*" does the same.
    patterns = subsets[choose_subset(subsets, subset, f"The dataset {name}")].patterns
    return _download(name, revision, [re.sub(r"\*\*/?", "*", pattern).removeprefix("./") for _, pattern in patterns])


def _download(name: str, revision: str | None, patterns: list[str] | None) -> Path:
    """Bring a dataset's files into the hub's cache, unless they are there, and give their folder."""
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns)
        )
    except MemoryError:
        raise
    except Exception as error:  # Its versions raise their own types, and those of two different HTTP libraries.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise ConfigError(
            f"Cannot get the dataset {name} ({cause}). Check the name and the connection. For a private or gated "
            "dataset, accept its terms and run `hf auth login`."
        ) from error
