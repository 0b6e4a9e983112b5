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


@pytest.fixture
def check_training(run_script, training_log):
    """The loss falls, and a run that was stopped in the middle of an epoch takes the same steps."""

    def check(script, **settings):
        run_script(script, output_dir="whole", **settings)
        for max_steps in (1, 3):
            run_script(script, output_dir="parts", max_steps=max_steps, **settings)
        whole, parts = ([record["loss"] for record in training_log(name)] for name in ("whole", "parts"))
        assert parts == whole[:3] and sum(whole[-2:]) < sum(whole[:2]) / 2
        return training_log("whole")

    return check
