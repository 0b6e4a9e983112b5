"""What earlier releases wrote must keep opening. The files under ``fixtures/`` are never regenerated."""

import hashlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lhotse import AudioSource, CutSet, Recording, validate

from lhotse_ext import load_field, relocate
from lhotse_ext.extraction.job import Job
from lhotse_ext.models.sources import weights_hash
from lhotse_ext.store.keys import stamp_of
from lhotse_ext.training import SpeechLanguageModel
from lhotse_samplers import SingleCutSampler
from tests.extraction.kit import assert_fresh, committed, run

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
EXPECTED = json.loads((FORMAT_1 / "expected.json").read_text())


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "extraction", tmp_path / "extraction")
    relocate(folder)
    return folder


def test_a_format_1_folder_opens_whole(folder):
    cuts = CutSet.from_file(folder / "cuts.jsonl.gz").to_eager()
    validate(cuts)
    assert list(cuts.ids) == list(EXPECTED["arrays"])
    for cut in cuts:
        assert cut.load_audio().shape == (1, cut.num_samples)
        for name, expected in EXPECTED["arrays"][cut.id].items():
            for array in (load_field(cut, name), cut.load_custom(name)):
                assert [str(array.dtype), list(array.shape), hashlib.sha256(array.data).hexdigest()[:16]] == expected


def test_a_format_1_job_can_be_continued(folder, extractors):
    """The shards are found, and today's provenance differs from the fixture's in its weights alone."""
    stored = json.loads((folder / "job.json").read_text())["fields"]
    fields = {name: extractors[name].provenance() | {"weights": stored[name]["weights"]} for name in stored}
    job = Job(folder, fields)
    assert [len(committed(job.shard_folder(name))) for name in ("whisper", "snac")] == [5, 5]


def test_a_folder_with_digests_is_recognised_after_a_checkout(tmp_path):
    """Git keeps no modification times, so only the digests of the samples can tell that this audio is the same."""
    folder = shutil.copytree(FORMAT_1.with_name("format-1-with-digests"), tmp_path / "extraction")
    (manifest,) = relocate(folder)
    result, computed = run(manifest, folder)
    assert computed == 0 and not (folder / "before-extraction").exists()
    assert_fresh(result, count=2)


def test_keys_and_hashes_stay_as_in_format_1(monkeypatch):
    """If either changed, an upgrade would compute every corpus again or refuse its folder."""
    layer = torch.nn.Linear(2, 2)
    layer.load_state_dict({"weight": torch.eye(2), "bias": torch.tensor([0.5, 2])})
    cut = Recording("a", [AudioSource("file", [0], "/corpus/a.wav")], 16000, 24000, 1.5).to_cut()
    with monkeypatch.context() as patch:
        patch.setattr("os.stat", lambda path: SimpleNamespace(st_size=48044, st_mtime_ns=10**18, st_ctime_ns=255))
        stamp = stamp_of(cut, Path("/out"), 0)
    assert (stamp.base, weights_hash(layer)) == ("ca2cdf00cc3179a7661e33af", "8acc026304c37088")
    assert stamp.key == "ca2cdf00cc3179a7661e3350"


def test_a_format_1_sampler_state_resumes(folder):
    sampler = SingleCutSampler(CutSet.from_file(folder / "cuts.jsonl.gz"), max_duration=0.75, shuffle=True, seed=1)
    sampler.load_state_dict(json.loads((FORMAT_1 / "sampler-state.json").read_text()))
    assert [list(batch.ids) for batch in sampler] == EXPECTED["remaining_batches"]


def test_a_model_with_a_projector_of_format_1_gives_its_loss():
    pytest.importorskip("transformers")
    model, ids = SpeechLanguageModel.from_pretrained(FORMAT_1.with_name("projector-1")), torch.tensor([[1, 0, 0, 5, 6]])
    loss = model(ids, torch.arange(12.0).reshape(2, 6).sin(), ids == 0, labels=ids).loss
    assert (model.whisper.model, loss.item()) == ("openai/whisper-tiny", pytest.approx(2.39084, abs=1e-4))
