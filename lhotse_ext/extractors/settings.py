"""The settings that every extractor has, and how settings are checked and recorded."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, get_args

from lhotse_ext.config import from_mapping
from lhotse_ext.errors import ConfigError

_Config = TypeVar("_Config", bound="ModelConfig")

Precision = Literal["float32", "float16", "bfloat16"]


@dataclasses.dataclass
class ModelConfig:
    """An extractor's settings. Derive a dataclass from it to add your own, each with a default.

    :param model: the hub name or path of the weights.
    :param device: ``"auto"`` (CUDA if there is one), ``"cpu"``, ``"cuda"`` or ``"cuda:N"``.
    """

    model: str = ""
    device: str = "auto"

    def __post_init__(self) -> None:
        # Both are kept as text, so that YAML can hold them.
        self.model, self.device = os.fspath(self.model), str(self.device)

    def to_dict(self) -> dict[str, Any]:
        """The settings by name."""
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls: type[_Config], data: Mapping[str, Any]) -> _Config:
        """The config with these settings. An unknown name or a value of the wrong type is refused."""
        return from_mapping(cls, data, cls.__name__)


def recorded_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide an extractor's output, as they read after being stored as JSON."""
    decisive = {name: value for name, value in settings.items() if name not in ("model", "device")}
    return json.loads(json.dumps(decisive, default=str))


def recorded_precision(precision: str) -> dict[str, str]:
    """The provenance's entry for a precision. Stored data that has none was computed in float32."""
    return {} if precision == "float32" else {"precision": precision}


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a setting that is not one of the texts in the ``Literal`` type ``choices``."""
    if not isinstance(value, str) or value not in get_args(choices):
        *others, last = (f'"{choice}"' for choice in get_args(choices))
        raise ConfigError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
