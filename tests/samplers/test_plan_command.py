import re

import pytest
from click.testing import CliRunner

from lhotse_ext.cli.plan import plan
from lhotse_ext.errors import ConfigError
from lhotse_ext.store.mixtures import find_split, read_mixture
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


def write_mixture(folder, text):
    (folder / "books").mkdir()
    make_cuts([3] * 100).to_file(folder / "books" / "libri_cuts_train.jsonl.gz")
    make_cuts([3] * 7).to_file(folder / "books" / "libri_cuts_dev.jsonl.gz")
    make_cuts([1] * 100).to_file(folder / "calls.jsonl")
    (folder / "mix.yaml").write_text(text)
    return folder / "mix.yaml"


def test_a_folder_is_planned_by_its_training_split(tmp_path):
    folder = write_mixture(tmp_path, "").with_name("books")
    result = invoke(folder, "--max-cuts", 9)
    assert "Planning libri_cuts_train.jsonl.gz" in result.output and re.search(r"Cuts +100\n", result.output)
    (folder / "libri_cuts_train.jsonl.gz").rename(folder / "libri_cuts_test.jsonl.gz")
    with pytest.raises(ConfigError, match="has several splits"):
        find_split(folder)


def test_a_mixture_shows_each_share_and_its_passes(tmp_path):
    path = write_mixture(tmp_path, "corpora:\n  books: books\n  2024: calls.jsonl\nweights: {books: 3, 2024: 5}\n")
    figures = report(path, "--max-duration", 30, "--pack")
    assert figures["Corpus books"] == "37.5% of the epoch, 50 cuts, 0.50 passes"
    assert figures["Corpus 2024"] == "62.5% of the epoch, 250 cuts, 2.50 passes"
    assert (figures["Steps"], figures["Padding"]) == ("14", "0.0%")


def test_a_mixture_of_pairs(tmp_path):
    path = write_mixture(tmp_path, "corpora:\n  talk: [calls.jsonl, books]\nby: cuts\nepoch_size: 40\n")
    figures = report(path, "--max-duration", 30, "--constant-length")
    assert (figures["Pairs"], figures["Target audio"]) == ("40", "120.0 s")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "under 'corpora'"),
        ("corpora: {books: books}\nweight: {books: 1}", "Did you mean 'weights'"),
        ("corpora: {books: books}\nweights: {book: 1}", "weight for 'book', but the corpora are 'books'"),
        ("corpora: {books: books}\nweights: {books: 70%}", "weight of 'books' must be a number"),
        ("corpora: {books: novels}", "corpus 'books': .*novels does not exist"),
        ("corpora: {books: {path: books, weight: 1}}", "Weights go under a key of their own"),
    ],
)
def test_wrong_mixture_files(text, message, tmp_path):
    with pytest.raises(ConfigError, match=f"mix.yaml.*{message}"):
        read_mixture(write_mixture(tmp_path, text))
