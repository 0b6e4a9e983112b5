"""Importing a package that only an optional extra installs."""

import importlib
from types import ModuleType

from lhotse_ext.errors import ConfigError


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import ``module``, or say in one line how to install it.

    :param extra: the extra of lhotse-ext that has it.
    :param purpose: what needs it, as the start of a sentence.
    """
    try:
        return importlib.import_module(module)
    except (ImportError, OSError, RuntimeError) as error:  # The last two: built for another torch.
        cause = str(error).partition("\n")[0]
        raise ConfigError(
            f'{purpose} needs {module} ({cause}). In the lhotse-ext checkout, run: pip install ".[{extra}]"'
        ) from error
