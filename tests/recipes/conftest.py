import json
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """``run_script("aishell_asr/train", epochs=2)`` runs a recipe's script in ``tmp_path`` and gives its output."""
    monkeypatch.chdir(tmp_path)

    def run(script, status=0, **settings):
        command = runpy.run_path(str(RECIPES / f"{script}.py"))["main"]
        arguments = [f"{key}={value}" for key, value in settings.items()]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def training_log():
    return lambda folder: [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]
