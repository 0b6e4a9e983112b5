"""The ``README.md`` of an exported dataset. It tells ``load_dataset`` the splits, and readers what the ids mean."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from lhotse_ext.errors import ConfigError
from lhotse_ext.exchange.orpheus_files import OrpheusFile
from lhotse_ext.files import replacing
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.text.tokens import TokenLayout

_FILE_NAME = "README.md"
_START, _END = "<!-- lhotse-ext writes this section anew at each export. -->", "<!-- End of lhotse-ext's section. -->"
_SECTION = re.compile(f"{re.escape(_START)}.*{re.escape(_END)}", re.DOTALL)
_MARKERS = (
    "start_of_human begin_of_text end_of_text end_of_human start_of_ai start_of_speech end_of_speech end_of_ai pad"
)
_TEXT = """\
# Speech as token sequences

| Split | Rows |
|---|---|
{splits}

Each row is one clip, with its `id`, `text`, `speaker` and `duration` in seconds. Its `input_ids` are

    start_of_human begin_of_text TEXT end_of_text end_of_human start_of_ai start_of_speech AUDIO end_of_speech end_of_ai

`labels` are not shifted. AUDIO has one id for each slot of each frame: `audio_start + codebook_size * slot + code`.
`lhotse-ext decode FOLDER listen -n 5` turns the first rows back into sound.

## Token layout

```json
{layout}
```

## Codec

```json
{codec}
```"""

_log = logging.getLogger(__name__)


def has_our_card(folder: Path) -> bool:
    """Whether an export wrote the card in ``folder``."""
    path = folder / _FILE_NAME
    return path.is_file() and _START.encode() in path.read_bytes()


class DatasetCard:
    """A folder's card. What its owner has added, such as a licence or more text, is kept."""

    def __init__(self, folder: Path) -> None:
        from huggingface_hub import RepoCard

        self._path = folder / _FILE_NAME
        try:
            card = RepoCard(self._path.read_text("utf-8-sig")) if self._path.exists() else None
        except (ValueError, yaml.YAMLError) as error:
            raise ConfigError(f"Cannot read the dataset card {self._path} ({error}). Mend or remove it.") from error
        self._header: dict[str, Any] = card.data.to_dict() if card else {"task_categories": ["text-to-speech"]}
        self._text = card.text.strip() if card else ""
        configs = self._header.get("configs", [])
        if not isinstance(configs, list) or not all(isinstance(each, dict) for each in configs):
            raise ConfigError(f"In the dataset card {self._path}, configs must be a list of mappings. Mend it.")
        self._other_configs = [each for each in configs if each.get("config_name") != "default"]
        if _START not in self._text:  # Then a default config describes someone's other files, and must not be lost.
            for config in configs:
                if config.get("config_name") == "default":
                    _log.warning("The export becomes the default config of %s. The old one is now 'original'.", folder)
                    self._other_configs.append(config | {"config_name": "original"})

    def write(self, splits: Mapping[str, Sequence[OrpheusFile]], layout: TokenLayout, codec: Provenance) -> None:
        """Describe the files of ``splits``, which all have this layout and codec."""
        data_files = [{"split": split, "path": [file.path.name for file in files]} for split, files in splits.items()]
        config = {"config_name": "default", "description": f"Export {_stamp(splits)}", "data_files": data_files}
        header = self._header | {"configs": [config, *self._other_configs]}

        names = ["text_size", "vocab_size", "audio_start", "slots", "codebook_size", *_MARKERS.split()]
        description = _TEXT.format(
            splits="\n".join(
                f"| `{split}` | {sum(file.num_rows for file in files):,} |" for split, files in splits.items()
            ),
            layout=json.dumps({name: getattr(layout, name) for name in names}, indent=2),
            codec=json.dumps(codec.to_dict(), indent=2),
        )
        section = f"{_START}\n{description}\n{_END}"
        text, replaced = _SECTION.subn(lambda _: section, self._text)
        if not replaced:
            text = f"{text}\n\n{section}".lstrip()
        with replacing(self._path) as scratch:
            front_matter = yaml.safe_dump(header, sort_keys=False, allow_unicode=True)
            scratch.write_text(f"---\n{front_matter}---\n\n{text}\n", encoding="utf-8")


def _stamp(splits: Mapping[str, Sequence[OrpheusFile]]) -> str:
    """Digits that change with any file, because ``load_dataset`` gives its cached rows until the header changes."""
    versions = [file.path.stat() for files in splits.values() for file in files]
    return hashlib.sha256(repr([(each.st_size, each.st_mtime_ns) for each in versions]).encode()).hexdigest()[:16]
