"""The API reference is what the docstrings say."""

import importlib

from scripts.make_api_reference import MODULES, PAGE, reference


def test_the_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == reference(), "Run `make docs`."


def test_every_public_name_has_a_docstring_of_its_own():
    values = [vars(module)[name] for module in map(importlib.import_module, MODULES) for name in module.__all__]
    # A dataclass without a docstring is given its signature as one.
    assert not [
        each.__name__ for each in values if (each.__doc__ or f"{each.__name__}(").startswith(f"{each.__name__}(")
    ]
