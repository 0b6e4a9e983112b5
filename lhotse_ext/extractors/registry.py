"""Making an extractor from its name, as a config file or a field's provenance gives it, also once published."""

import dataclasses
import logging
import os
import pkgutil
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_type_hints

from huggingface_hub import constants as hub
from lhotse import FeatureExtractor
from lhotse.features.base import FEATURE_EXTRACTORS

from lhotse_ext.config import check_keys, convert, from_mapping
from lhotse_ext.errors import ConfigError
from lhotse_ext.extractors.base import ModelExtractor
from lhotse_ext.files import user_path
from lhotse_ext.models.devices import choose_device
from lhotse_ext.models.sources import ModelUnavailableError
from lhotse_ext.store.provenance import Provenance

#: A package that lists an extractor class under this entry point group makes it known by name.
ENTRY_POINT_GROUP = "lhotse_ext.extractors"

_NAME_IT = "Name the model that made them with --model (codec_model for generate.py)."

_log = logging.getLogger(__name__)


def find_extractor_type(name: str, where: str) -> type[FeatureExtractor]:
    """The class that ``name`` stands for: a name registered with Lhotse, an entry point or an import path.

    :param where: the place to name in messages.
    """
    if name in FEATURE_EXTRACTORS:
        return FEATURE_EXTRACTORS[name]
    plugins = {entry.name: entry.value for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in plugins and "." not in name and ":" not in name:
        advice = "feature_type must be a known extractor, or an import path such as my_package:MyCodec"
        check_keys([name], [*FEATURE_EXTRACTORS, *plugins], f"{where} ({advice})")
    return _import_class(plugins.get(name, name), where)


def make_extractor(name: str, settings: Mapping[str, Any], where: str, device: str | None = None) -> FeatureExtractor:
    """The extractor called ``name``, with these settings.

    :param device: replaces the ``device`` setting, if the extractor has one.
    """
    kind = find_extractor_type(name, where)
    if issubclass(kind, ModelExtractor):
        chosen = {} if device is None else {"device": device}
        return kind(from_mapping(kind.config_type, {**settings, **chosen}, where))

    known = [field.name for field in dataclasses.fields(kind.config_type)]
    check_keys(settings, known, where)
    chosen = {"device": str(choose_device(device))} if device is not None and "device" in known else {}
    build = getattr(kind.config_type, "from_dict", lambda values: kind.config_type(**values))
    values = _typed_settings(kind.config_type, settings, where)
    try:
        return kind(build({**values, **chosen}))
    except (AssertionError, ImportError, TypeError, ValueError) as error:  # Lhotse's ways of refusing a config.
        raise ConfigError(f"{where}: {kind.__name__} cannot be set up ({error!r:.200}). Check its settings.") from error


def _typed_settings(config_type: Any, settings: Mapping[str, Any], where: str) -> dict[str, Any]:
    """Settings for the ``from_dict`` of one of Lhotse's configs, which would take the text ``no`` for true."""
    hints = get_type_hints(config_type)
    typed: dict[str, Any] = {}
    for key, value in settings.items():
        hint = hints.get(key, Any)
        if dataclasses.is_dataclass(hint) and isinstance(value, dict):
            typed[str(key)] = _typed_settings(hint, value, f"{where}: {key}")
        elif hint in (float, float | None) and type(whole := convert(value, Any, where)) is int:
            typed[str(key)] = whole  # The name of a field's shards follows from its settings, as they are spelt.
        else:  # Lhotse's hints often leave None out.
            typed[str(key)] = None if value is None else convert(value, hint, f"{where}: {key}")
    return typed


def decoder_for(provenance: Provenance, model: str | None = None, device: str = "auto") -> ModelExtractor:
    """The codec that made a field, ready to decode it. Codes whose extractor was not recorded count as SNAC's.

    :param model: where its weights are now, if not where they were.
    :raises ConfigError: the codec cannot be found, has no decoder or has other weights than the codes were made with.
    """
    name = provenance.extractor or "snac"
    where = f"The codec {name!r}"
    if name in FEATURE_EXTRACTORS or provenance.import_path is None:
        kind = find_extractor_type(name, where)
    else:
        kind = _import_class(provenance.import_path, where)
    if not issubclass(kind, ModelExtractor) or kind.decode_codes is ModelExtractor.decode_codes:
        raise ConfigError(f"The extractor {name!r} has no decoder, so its output cannot be turned into audio.")

    if not model and is_local_path(provenance.model) and not user_path(str(provenance.model)).exists():
        raise ConfigError(f"The codes were made with {provenance.model!r}, and there is no such path. {_NAME_IT}")

    settings = provenance.config | {"device": device}
    if model or provenance.model:
        settings["model"] = model or provenance.model
    codec = kind(from_mapping(kind.config_type, settings, where))
    try:
        loaded = Provenance(codec.provenance())
    except ModelUnavailableError as error:
        cause = str(error).partition(". ")[0]  # The remedy that follows is an option of `extract`.
        raise ConfigError(f"{cause}. {_NAME_IT}") from error
    if not provenance.same_weights(loaded):
        raise ConfigError(
            f"The codes were made with the weights {provenance.weights}, but {loaded.model!r} has {loaded.weights}, "
            f"which would give noise. {_NAME_IT}"
        )
    if loaded.untrained:
        _log.warning("The weights of %r are UNTRAINED, so the audio will be noise of the right length.", loaded.model)
    return codec


def is_local_path(model: object) -> bool:
    """Whether a model's name is surely a path. ``models/snac`` may as well be a name on the hub."""
    return isinstance(model, str) and (Path(model).is_absolute() or model.startswith(("~", "./", "../")))


def publishable(provenance: Provenance) -> Provenance:
    """``provenance`` without the paths of this machine. The hash of the weights still says which model it was."""
    entries = {
        key: value for key, value in provenance.entries.items() if key in ("model", "config") or not _has_path(value)
    }
    if provenance.model and not _is_hub_name(provenance):
        entries["model"] = None
    if "config" in entries:
        entries["config"] = {key: value for key, value in provenance.config.items() if not _has_path(value)}
    return Provenance(entries)


def _is_hub_name(provenance: Provenance) -> bool:
    """``owner/name`` may as well be a path from the folder that ``extract`` ran in, so the model must be known."""
    model = str(provenance.model)
    kind = FEATURE_EXTRACTORS.get(provenance.extractor)
    is_default = kind is not None and model == getattr(kind.config_type, "model", None)
    is_cached = os.path.isdir(f"{hub.HF_HUB_CACHE}/models--{model.replace('/', '--')}")  # noqa: PTH112 (any length)
    return is_default or is_cached


def _has_path(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_path(list(value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_path, value))
    return isinstance(value, str) and ("/" in value or "\\" in value)


def _import_class(path: str, where: str) -> type[FeatureExtractor]:
    if "__main__" in path:  # Importing such a module would run it as a program.
        raise ConfigError(f"{where}: {path!r} is a script. Put the extractor into a module that can be imported.")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{where}: cannot import {path!r} ({error}). Install its package, or add its folder to PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, FeatureExtractor)):
        raise ConfigError(f"{where}: {path!r} is not a class derived from ModelExtractor or FeatureExtractor.")
    return found
