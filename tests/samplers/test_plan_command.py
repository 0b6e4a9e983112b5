import re

import pytest
from click.testing import CliRunner

from lhotse_ext.cli.plan import plan
from lhotse_samplers import CutPairsSampler
from tests.samplers.kit import make_cut, make_cuts, random_cuts


def invoke(*arguments):
    return CliRunner().invoke(plan, [str(argument) for argument in arguments])


def report(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return dict(re.split(r"\s{2,}", line) for line in result.stdout.splitlines())


@pytest.fixture
def cuts(tmp_path):
    make_cuts([2, 4, 5, 5, 12, 3]).to_file(tmp_path / "cuts.jsonl.gz")
    return tmp_path / "cuts.jsonl.gz"


def test_figures_worked_out_from_the_durations(cuts):
    # The batches are [2, 4], [5, 5], [12] and [3].
    assert report(cuts.parent, "--max-duration", 10, "--no-shuffle", "--world-size", 2) == {
        "Cuts": "6",
        "Steps": "2 on each of 2 ranks",
        "Cuts in a batch": "1 to 2, median 1",
        "Fill": "77.5% of the tightest limit",
        "Audio": "31.0 s",
        "Padding": "6.1%",
        "Largest batch": "12.0 s padded, size 1",
        "Rank balance": "13.0 s to 20.0 s padded for each rank; 25.0% spent waiting",
        "Over a limit": "1, each alone in its batch",
    }


def test_a_folder_with_both_sides_is_planned_as_pairs(tmp_path):
    sides = tmp_path / "cuts_source.jsonl.gz", tmp_path / "cuts_target.jsonl.gz"
    for path, durations in zip(sides, ([2, 4, 5], [3, 1, 9]), strict=True):
        make_cuts(durations).to_file(path)
    assert report(tmp_path, "--max-duration", 10) == report(*sides, "--max-duration", 10)


def test_dropped_and_repeated_cuts(cuts):
    assert report(cuts, "--max-cuts", 4, "--drop-last")["Dropped"] == "2"
    assert report(cuts, "--max-cuts", 4, "--world-size", 8)["Repeated"].startswith("2, so that")


def test_pairs_match_the_sampler(tmp_path):
    paths = [tmp_path / "source.jsonl.gz", tmp_path / "target.jsonl.gz"]
    for seed, path in enumerate(paths):
        random_cuts(300, seed).to_file(path)
    figures = report(*paths, "--max-duration", 40, "--max-target-duration", 60, "--seed", 3, "--epoch", 2)
    sampler = CutPairsSampler(*paths, max_source_duration=40, max_target_duration=60, shuffle=True, seed=3)
    sampler.set_epoch(2)
    padded = [len(target) * max(cut.duration for cut in target) for _, target in sampler]
    audio = sum(cut.duration for cut in random_cuts(300, 1))
    assert figures["Steps"] == str(len(padded))
    assert figures["Target padding"] == f"{1 - audio / sum(padded):.1%}"
    assert report(*paths, "--max-duration", 40) == report(*paths, "--max-duration", 40, "--max-target-duration", 40)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Give a limit"),
        (["--max-duration", 0], 2, "not a positive number"),
        (["--max-duration", "nan"], 2, "not a positive number"),
        (["--max-frames", "snac=many"], 2, "not a valid integer"),
        (["--max-target-duration", 9], 2, "need TARGET_CUTS"),
        (["--max-cuts", 2, "--quadratic-duration", 9], 2, "needs --max-duration"),
        (["missing.jsonl", "--max-cuts", 2], 2, "does not exist"),
        (["--max-frames", "snac=100"], 1, "no temporal array 'snac'"),
        (["--max-cuts", 4, "--drop-last", "--world-size", 2], 1, "leaves the epoch empty"),
    ],
)
def test_exit_status(cuts, arguments, status, message):
    result = invoke(cuts, *arguments)
    assert (result.exit_code, message in result.output) == (status, True), result.output


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bad.jsonl", "{", "line 1"),
        ("empty.jsonl", "", "there are no cuts"),
        ("notes.txt", "hello", "not a cut manifest"),
        ("recordings.json", f"[{make_cut('a', 1).recording.to_dict()}]".replace("'", '"'), "not a cut manifest"),
    ],
)
def test_unusable_data(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    result = invoke(tmp_path / name, "--max-duration", 9)
    assert (result.exit_code, message in result.output) == (1, True), result.output
