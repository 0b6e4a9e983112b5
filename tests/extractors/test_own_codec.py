"""A codec that is defined outside the package, with public names only, goes through every stage."""

import ast
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from lhotse import CutSet
from lhotse.features.base import FEATURE_EXTRACTORS

import lhotse_ext
from lhotse_ext import ConfigError, DataError, OrpheusDataset, analyze, extract
from lhotse_ext.extractors.registry import decoder_for
from lhotse_ext.store.provenance import Provenance
from tests.docs.pages import ROOT, blocks
from tests.extractors import my_codec
from tests.extractors.my_codec import MuLaw, MuLawConfig
from tests.spoken import run, tokenizer
from tests.support import contents

SOURCE = Path(my_codec.__file__).read_text()


@pytest.fixture
def command(cuts, tmp_path):
    cuts.to_file(tmp_path / "input.jsonl.gz")
    (tmp_path / "fields.yaml").write_text("phone: {feature_type: 'tests.extractors.my_codec:MuLaw', levels: 32}")
    return ["extract", str(tmp_path / "input.jsonl.gz"), str(tmp_path / "out"), "-f", str(tmp_path / "fields.yaml")]


@pytest.fixture
def expected(cuts, tmp_path):
    return contents(extract(cuts, {"phone": MuLaw(MuLawConfig(levels=32))}, tmp_path / "expected"))


def result(tmp_path):
    return CutSet.from_file(tmp_path / "out/cuts.jsonl.gz")


def test_it_is_short_uses_public_names_and_stands_in_the_manual():
    assert len(SOURCE.splitlines()) < 40 and "._" not in SOURCE
    imports = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.ImportFrom)]
    ours = [alias.name for node in imports if node.module.startswith("lhotse_ext") for alias in node.names]
    assert ours and set(ours) <= set(lhotse_ext.__all__)
    assert SOURCE in [block.text for block in blocks("docs/extractors.md", "python")]


def test_from_corpus_to_sound(command, cuts, tmp_path, monkeypatch):
    monkeypatch.delitem(FEATURE_EXTRACTORS, "mu-law")  # Each stage must find the class by its import path.
    run(*command)
    extracted = result(tmp_path).to_eager()
    assert extracted[1].load_phone().shape == (200, 40) and extracted[1].load_phone().dtype == np.int16

    report = analyze(tmp_path / "out")
    assert report.ready and "phone" in report.parts[""]["codes"]

    dataset = OrpheusDataset(tokenizer(), field="phone", layout="after_tokenizer")
    assert dataset[extracted]["input_ids"].shape[1] > 40 * len(extracted[3].load_phone())

    tokenizer().save(str(tmp_path / "tokenizer.json"))
    layout = ["--layout", "after_tokenizer", "--tokenizer", tmp_path / "tokenizer.json"]
    run("export", "orpheus", tmp_path / "out", tmp_path / "rows", "--field", "phone", *layout)
    run("decode", tmp_path / "rows", tmp_path / "listen")
    for cut in cuts:
        heard, rate = soundfile.read(tmp_path / f"listen/{cut.id}.wav")
        original = soxr.resample(cut.load_audio()[0], cut.sampling_rate, rate)
        assert rate == 8000 and abs(len(heard) - len(original)) <= 1
        assert np.corrcoef(heard[: len(original)], original[: len(heard)])[0, 1] > 0.99


def test_codes_that_are_all_zero_are_not_ready(cuts, tmp_path, monkeypatch):
    encode = MuLaw.encode_clips
    monkeypatch.setattr(MuLaw, "encode_clips", lambda self, clips: [0 * codes for codes in encode(self, clips)])
    assert not analyze(extract(cuts, {"phone": MuLaw()}, tmp_path / "out")).ready


def test_under_worker_processes(command, expected, tmp_path):
    run(*command, "-j", 2)
    assert contents(result(tmp_path)) == expected


def test_under_torchrun(command, expected, tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    subprocess.run([*torchrun, "-m", "lhotse_ext", *command], env=os.environ | {"PYTHONPATH": path}, check=True)
    assert contents(result(tmp_path)) == expected


def test_under_dask(command, expected, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster:
        run(*command, "--scheduler", cluster.scheduler_address)
    assert contents(result(tmp_path)) == expected


def test_an_entry_point_makes_it_known_by_name(command, expected, tmp_path, monkeypatch):
    package = tmp_path / "site/phones-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: phones\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[lhotse_ext.extractors]\nphone = tests.extractors.my_codec:MuLaw\n")
    monkeypatch.syspath_prepend(package.parent)
    (tmp_path / "fields.yaml").write_text("phone: {levels: 32}")
    run(*command)
    assert contents(result(tmp_path)) == expected


def test_other_settings_are_refused_by_name(command, tmp_path):
    run(*command)
    (tmp_path / "fields.yaml").write_text("phone: {feature_type: mu-law}")
    assert "levels was 32 and is now 64" in run(*command, status=2)


@pytest.mark.parametrize(
    ("name", "words"),
    [("absent.module:Codec", "PYTHONPATH"), ("json:loads", "not a class"), ("mulaw", "Did you mean 'mu-law'")],
)
def test_a_wrong_name_is_explained(command, tmp_path, name, words):
    (tmp_path / "fields.yaml").write_text(json.dumps({"phone": {"feature_type": name}}))
    assert words in run(*command, status=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda codes: [codes.T], r"shape \(40, 3\)"),
        (lambda codes: [codes + 64], "codes from 0 to 63"),
        (lambda codes: [codes / 2], "float64 values"),
        (lambda codes: [], "0 results for 1 clips"),
    ],
)
def test_output_that_does_not_fit_its_description_is_refused(change, message):
    class Faulty(MuLaw):
        def encode_clips(self, clips):
            return change(super().encode_clips(clips)[0])

    with pytest.raises(ConfigError, match=message):
        Faulty().encode(np.zeros(120), 8000)


def test_embeddings_that_are_not_finite_are_the_clips_fault():
    class Embeddings(MuLaw):
        def describe_output(self):
            return dataclasses.replace(super().describe_output(), codebook_size=None)

        def encode_clips(self, clips):
            return [np.full((3, 40), np.nan)]

    with pytest.raises(DataError, match="NaN"):
        Embeddings().encode(np.zeros(120), 8000)


def test_a_model_that_is_gone_is_asked_for_with_the_decoders_own_option(tmp_path):
    with pytest.raises(ConfigError, match=r"no such path\. Name the model that made them with --model"):
        decoder_for(Provenance({"extractor": "snac", "model": str(tmp_path / "gone"), "weights": "1"}))


def test_a_field_without_a_decoder_is_named(whisper):
    with pytest.raises(ConfigError, match="'whisper' has no decoder"):
        decoder_for(Provenance(whisper.provenance()))
