"""Ranks do only their own bookkeeping, and exit status 0 means that a manifest exists or is to come."""

import os
import shutil

import pytest
from click.testing import CliRunner
from lhotse import CutSet

from lhotse_ext import files
from lhotse_ext.cli import main
from lhotse_ext.store import drafts, rows
from tests.extraction.kit import Samples, as_manifest, assert_fresh, change_one_sample, in_folder, run
from tests.support import speech, write_cut


@pytest.fixture
def corpus(cuts, tmp_path):
    """Of two ranks, rank 0 has the clips 0, 2 and 3."""
    return as_manifest(cuts, tmp_path / "corpus.jsonl.gz")


def rank(number, corpus, **options):
    return run(corpus, corpus.parent / "out", rank=number, world_size=2, **options)


@pytest.mark.parametrize(("change", "computed"), [(lambda path: os.utime(path, (0, 0)), 3), (change_one_sample, 4)])
def test_a_file_that_changes_between_two_ranks_runs(corpus, tmp_path, change, computed):
    assert rank(0, corpus) == (None, 3)
    change(tmp_path / "audio/clip3.wav")
    result, count = rank(1, corpus)
    assert count == computed
    assert_fresh(result)


def test_a_corpus_that_changes_between_two_ranks_runs(cuts, corpus):
    rank(0, corpus)
    as_manifest(CutSet.from_cuts(list(cuts)[1:]), corpus)
    assert_fresh(rank(1, corpus)[0], count=5)


@pytest.mark.parametrize("lost", ["shards/*/*.h5", "ranks/*/0.report"])
def test_the_last_rank_makes_up_for_what_was_damaged_meanwhile(corpus, tmp_path, lost):
    rank(0, corpus)
    next((tmp_path / "out").glob(lost)).write_text("{")
    assert_fresh(rank(1, corpus)[0])


def test_a_corpus_that_grew_is_shared_again(cuts, corpus, tmp_path, capsys):
    rank(0, corpus)
    rank(1, corpus)
    new = [write_cut(tmp_path / f"new{i}.wav", speech(2, 22050, 30 + 3 * i), 22050) for i in range(2)]
    as_manifest(CutSet.from_cuts([*cuts, *new]), corpus)
    capsys.readouterr()
    assert rank(0, corpus) == (None, 1) and "still at work (1)" in capsys.readouterr().err
    result, computed = rank(1, corpus)
    assert computed == 1
    assert_fresh(result, count=8)


@pytest.mark.parametrize("at_once", [False, True])
def test_each_rank_reads_its_own_copy_of_the_corpus(cuts, corpus, tmp_path, monkeypatch, at_once):
    shutil.copytree(tmp_path / "audio", tmp_path / "copy", copy_function=shutil.copyfile)
    copy = as_manifest(in_folder(cuts, tmp_path / "copy"), tmp_path / "copy.jsonl")

    def encode_clips(extractor, clips):
        monkeypatch.undo()
        assert rank(0, copy) == (None, 3)
        return extractor.encode_clips(clips)

    if at_once:
        monkeypatch.setattr(Samples, "encode_clips", encode_clips)
    else:
        rank(0, copy)
    result, computed = rank(1, corpus)
    assert computed == 3
    assert_fresh(result)


def test_a_finished_job_builds_no_cut_and_writes_nothing(corpus, tmp_path, monkeypatch):
    rank(0, corpus)
    rank(1, corpus)
    before = (tmp_path / "out/cuts.jsonl.gz").stat().st_mtime_ns
    parsed = []
    monkeypatch.setattr(rows, "deserialize_cut", None)
    monkeypatch.setattr(rows, "decode_row", lambda line, decode=rows.decode_row: parsed.append(line) or decode(line))
    result, computed = rank(0, corpus)
    assert (len(parsed), computed) == (3, 0) and (tmp_path / "out/cuts.jsonl.gz").stat().st_mtime_ns == before
    assert_fresh(result)


@pytest.mark.parametrize("text_changes", [False, True])
def test_an_interrupted_manifest_is_continued_unless_the_input_has_changed(
    cuts, corpus, tmp_path, monkeypatch, text_changes
):
    written = []

    def plain_json_line(row):
        written.append(row["id"])
        if len(written) == 5:
            raise KeyboardInterrupt
        return files.plain_json_line(row)

    monkeypatch.setattr(drafts, "_PIECE_CUTS", 2)
    monkeypatch.setattr(drafts, "plain_json_line", plain_json_line)
    with pytest.raises(KeyboardInterrupt):
        run(corpus, tmp_path / "out")
    assert not (tmp_path / "out/cuts.jsonl.gz").exists()
    if text_changes:
        cuts[0].supervisions[0].text = "Mended"
        as_manifest(cuts, corpus)
    result, _ = run(corpus, tmp_path / "out")
    assert written[5:] == (list(cuts.ids) if text_changes else ["clip4", "clip5"])
    assert [cut.supervisions for cut in result] == [cut.supervisions for cut in cuts]
    assert_fresh(result)
    assert not list((tmp_path / "out").rglob("*.piece"))


def test_a_slurm_batch_script_does_everything_unless_it_names_its_rank(corpus, snac_checkpoint, tmp_path):
    script = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "-5", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}

    def command(*options):
        arguments = ["extract", corpus, tmp_path / "out", "--snac", snac_checkpoint(), "-d", "cpu", *options]
        return CliRunner().invoke(main, list(map(str, arguments)), env=script)

    assert command("--rank", 2, "--world-size", 2).exit_code == 2
    assert "for 3 cuts" in command("--rank", 1, "--world-size", 2).stdout
    assert "cuts.jsonl.gz (6 cuts)" in command().stdout


def test_a_url_as_the_output_is_refused_before_any_work(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outcome = CliRunner().invoke(main, ["extract", str(corpus), "s3://bucket/out", "--snac", "absent"])
    assert outcome.exit_code == 2 and "s3://bucket/out is a URL" in outcome.stderr and not (tmp_path / "s3:").exists()
