"""``score``, with whisper-tiny on the demo corpus's speech."""

import json
import shutil

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from lhotse import CutSet, SupervisionSegment

from lhotse_ext import ConfigError, DataError, prepare, score
from lhotse_ext.cli import main
from tests.support import DEMO_CORPUS, write_cut

TINY = "openai/whisper-tiny"
ECHO, SPIDER = "What exactly is an echo?", "How many legs does a spider have?"


def run(*arguments):
    return CliRunner().invoke(main, ["score", *map(str, arguments), "--model", TINY])


@pytest.fixture
def corpus(tmp_path):
    """Two parts. One clip has another's text, and one is not audio."""
    folder = tmp_path / "corpus"
    folder.mkdir()
    for name, source in {"echo": "echo", "spider": "spider", "wrong": "egg"}.items():
        shutil.copy(DEMO_CORPUS / f"audio/{source}-question.ogg", folder / f"{name}.ogg")
    (folder / "broken.ogg").write_bytes(b"OggS")
    rows = [f"echo.ogg|{ECHO}|train", f"spider.ogg|{SPIDER}|test", "wrong.ogg|Red \x1b[2J|test", "broken.ogg|Lost|test"]
    (folder / "metadata.csv").write_text("\n".join(["audio|text|split", *rows]))
    return folder


def test_the_command(corpus, tmp_path):
    outcome = run(corpus, "--language", "en", "--json", tmp_path / "score.json")
    assert outcome.exit_code == 0, outcome.output
    found = json.loads((tmp_path / "score.json").read_text())
    train, test = found["parts"]["train"], found["parts"]["test"]
    assert train["wer"] < 0.2 < test["wer"]
    assert found["wer"] == (train["word_errors"] + test["word_errors"]) / (train["words"] + test["words"])
    assert (found["worst"][0]["id"], found["worst"][0]["part"]) == ("wrong", "test")
    assert (found["clips"], found["scored"], [each["id"] for each in found["unreadable_clips"]]) == (4, 3, ["broken"])
    assert "3 of 4 clips scored, 1 unreadable" in outcome.stdout and "broken" in outcome.stderr
    assert "\x1b" not in outcome.output

    with (corpus / "metadata.csv").open("a") as table:
        table.write("\ngone.ogg|Lost|dev\naway.ogg|Lost|dev")
    again = run(corpus, "--part", "train", "--json", tmp_path / "score.json")
    assert again.exit_code == 0 and list(json.loads((tmp_path / "score.json").read_text())["parts"]) == ["train"]
    assert "dev: 0 of 2 clips scored, 2 unreadable" in run(corpus).stdout


def test_audio_that_is_lost_after_preparing_is_counted_and_mostly_lost_audio_fails(corpus, tmp_path):
    prepare(corpus, tmp_path / "prepared")
    (corpus / "spider.ogg").unlink()
    (corpus / "wrong.ogg").write_bytes(b"")
    outcome = run(tmp_path / "prepared", "--json", "-")
    found = json.loads(outcome.stdout)
    assert outcome.exit_code == 1 and "Most clips could not be read" in outcome.stderr
    assert [each["id"] for each in found["unreadable_clips"]] == ["spider", "wrong"]
    assert (found["parts"]["test"]["wer"], found["parts"]["test"]["unreadable"], found["scored"]) == (None, 2, 1)


def test_long_cuts(tmp_path):
    (echo, rate), (spider, _) = (
        soundfile.read(DEMO_CORPUS / f"audio/{name}-question.ogg") for name in ("echo", "spider")
    )
    whole = write_cut(tmp_path / "long.wav", np.concatenate([echo, np.zeros(45 * rate), spider]), rate)
    whole.supervisions[0].text, whole.supervisions[0].language = f"{ECHO} {SPIDER}", "English"
    timed = whole.with_id("timed")
    timed.supervisions = [
        SupervisionSegment("first", "long", 0, len(echo) / rate, text="Nothing like it at all."),
        SupervisionSegment("second", "long", 45 + len(echo) / rate, len(spider) / rate, text=SPIDER),
    ]
    result = score({"whole": CutSet([whole]), "timed": iter([timed, whole.drop_supervisions()])}, TINY)
    assert result.parts["whole"].errors.word_errors <= 1
    assert (result.parts["timed"].scored, result.parts["timed"].without_text) == (2, 1)
    assert result.worst[0].id == "first" and "spider" not in result.worst[0].hypothesis


def test_refusals(corpus, cuts):
    table = (corpus / "metadata.csv").read_text()
    assert run(corpus, "--json", corpus / "metadata.csv").exit_code == 2
    assert (corpus / "metadata.csv").read_text() == table
    with pytest.raises(ConfigError, match="no part 'dev'"):
        score(corpus, TINY, parts=["dev"])
    with pytest.raises(DataError, match="No clip has a transcript"):
        score(cuts.drop_supervisions(), TINY)
    cuts[5].supervisions[0].language = "Klingon"
    with pytest.raises(ConfigError, match=r"Cut 'clip5'.*'Klingon'.*--language"):
        score(cuts, TINY)
