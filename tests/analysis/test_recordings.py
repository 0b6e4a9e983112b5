"""Faults planted in the recordings of a sound corpus."""

import io
import json
import tarfile

import numpy as np
import pytest
import soundfile
import soxr
from lhotse import AudioSource, CutSet
from lhotse.utils import fastcopy

from lhotse_ext import extract, prepare
from lhotse_ext.analysis import analyze
from lhotse_ext.analysis.recordings.contours import FREQUENCIES, ContourMeter
from tests.analysis import kit
from tests.analysis.kit import found
from tests.analysis.spoken_kit import RATE, listen, noise, samples_of, sound_cuts, spoken_cut
from tests.support import DEMO_CORPUS, speech


def seconds(samples):
    return np.arange(len(samples)) / RATE


def melody(samples):
    pitches = 220 * 2 ** (np.random.default_rng(0).integers(12, size=99) / 12)
    return 0.2 * np.sin(2 * np.pi * pitches[(3 * seconds(samples)).astype(int)] * seconds(samples))


FAULTS = {
    "zeros": ("silence", np.zeros_like),
    "offset": ("silence", lambda x: 0 * x + 0.3),
    "dither": ("silence", lambda x: noise(len(x), 3e-5)),
    "quiet": ("low_level", lambda x: x / 100),
    "noise": ("no_speech", lambda x: noise(len(x), 0.1)),
    "pulses": ("no_speech", lambda x: noise(len(x), 0.1) * np.sin(10 * seconds(x))),
    "beeps": ("no_speech", lambda x: 0.3 * np.sin(3000 * seconds(x)) * (seconds(x) % 0.5 < 0.3)),
    "melody": ("no_speech", melody),
    "click": ("no_speech", lambda x: noise(len(x), 1e-3) + 0.9 * (np.arange(len(x)) == 9000)),
    "noisy": ("noisy", lambda x: x + noise(len(x), x.std())),
    "clipped": ("clipping", lambda x: (8 * x).clip(-1, 1)),
    "clipped low": ("clipping", lambda x: x.clip(-0.1, 0.1)),
    "clipped right": ("clipping", lambda x: np.stack([x, (8 * x).clip(-1, 1)])),
    "integers": ("integer_scale", lambda x: x * 32768),
    "inverted": ("cancelling_channels", lambda x: np.stack([x, -x])),
    "late": ("leading_silence", lambda x: np.pad(x, (2 * RATE, 0))),
    "late, after a click": ("leading_silence", lambda x: np.concatenate([[0.5], noise(2 * RATE, 1e-3), x])),
    "early": ("trailing_silence", lambda x: np.append(x, noise(2 * RATE, 1e-3))),
}


@pytest.mark.parametrize(("check", "plant"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_the_only_finding(tmp_path, check, plant):
    report = listen([*sound_cuts(tmp_path, 2), spoken_cut(tmp_path, "bad", 4, plant(samples_of(4)))])
    is_error = check in ("integer_scale", "cancelling_channels")
    assert found(report) == {check: ("error" if is_error else "warning", ["bad"])} and report.ready != is_error
    assert isinstance(report.findings[0].cases[0]["value"], float)
    json.dumps(report.to_dict(), allow_nan=False)


def test_the_demo_corpus_is_sound_before_any_extraction(tmp_path):
    prepare(DEMO_CORPUS / "pairs.jsonl", tmp_path)
    report = analyze(tmp_path, audio=True)
    assert report.findings == [] and report.recordings_read and "nothing has been extracted" in str(report)
    assert report.parts["source"]["recordings"]["read"] == 16
    unread = analyze(tmp_path)
    assert not unread.ready and unread.recordings_read is False and "Not read: the recordings" in str(unread)


@pytest.mark.parametrize(
    ("change", "rate", "suffix"),
    [
        (lambda x: x, 8000, "mp3"),
        (lambda x: x, 48000, "flac"),
        (lambda x: np.stack([x, 0 * x]), 16000, "wav"),
        (lambda x: np.stack([x, np.roll(x, 40)]), 44100, "wav"),
        (lambda x: x / 2 + 0.3, 11025, "wav"),
        (lambda x: x + noise(len(x), x.std() / 6), 24000, "wav"),
        (lambda x: np.round(x * 30) / 128, 8000, "wav"),
    ],
)
def test_other_sound_recordings_are_not_flagged(tmp_path, change, rate, suffix):
    samples = change(soxr.resample(samples_of(0), RATE, rate))
    assert listen([spoken_cut(tmp_path, "clip", 0, samples, rate, suffix)]).findings == []


def test_measurements_are_what_was_planted(tmp_path):
    spoken = samples_of(0)
    variants = [
        spoken,
        spoken / 10,
        spoken + noise(len(spoken), spoken.std() / 10**0.5),
        np.pad(spoken, (RATE, 2 * RATE)),
    ]
    variants.append(spoken.clip(-0.1, 0.1))
    listen(
        [spoken_cut(tmp_path, f"v{i}", 0, each) for i, each in enumerate(variants)], write_table=tmp_path / "t.jsonl"
    )
    plain, quiet, noisy, padded, clipped = map(json.loads, (tmp_path / "t.jsonl").read_text().splitlines())
    assert plain["level_db"] == pytest.approx(20 * np.log10(spoken.std()), abs=1.5)
    assert plain["peak"] == pytest.approx(np.abs(spoken).max(), rel=1e-4)
    assert quiet["level_db"] == pytest.approx(plain["level_db"] - 20, abs=0.01)
    assert noisy["snr_db"] == pytest.approx(10, abs=1)
    assert padded["leading_silence"] == pytest.approx(plain["leading_silence"] + 1, abs=0.04)
    assert padded["trailing_silence"] == pytest.approx(plain["trailing_silence"] + 2, abs=0.04)
    assert clipped["clipped_percent"] == pytest.approx(100 * np.mean(np.abs(spoken) > 0.1), rel=0.15)


@pytest.mark.parametrize("rate", [8000, 22050, 48000])
def test_contours_are_a_fourier_transform_however_the_audio_is_divided(rate):
    def contours(blocks):
        meter = ContourMeter(rate)
        for block in blocks:
            meter.add(block)
        return meter.finish()

    samples = speech(1, rate, start=0.3)
    whole, divided = contours([samples]), contours(np.split(samples, [7, 300, 5001, rate - 3]))
    np.testing.assert_allclose(divided.spectra, whole.spectra, atol=1e-7)
    step = round(whole.shift * rate)
    variances = samples[: rate // step * step].reshape(-1, step).astype(float).var(axis=1)
    for each in (whole, divided):
        np.testing.assert_allclose(each.power, variances, rtol=1e-3, atol=1e-10)

    times = np.arange(round(0.04 * rate)) / rate
    basis = np.hanning(len(times))[:, None] * np.exp(2j * np.pi * np.outer(times, FREQUENCIES))
    windows = np.lib.stride_tricks.sliding_window_view(samples[rate // 2000 :], len(times))[::step]
    expected = np.abs(windows @ basis)[: len(whole.spectra)]
    for index in range(len(FREQUENCIES)):  # The low-pass filter has its own gain at each frequency.
        assert np.corrcoef(expected[:, index], whole.spectra[: len(expected), index])[0, 1] > 0.995


@pytest.mark.parametrize("length", [1, 2, 100, 881, 905, 1500])
@pytest.mark.parametrize("rate", [100, 22050])
def test_the_shortest_clips_are_measured(tmp_path, length, rate):
    cut = spoken_cut(tmp_path, "blip", 0, noise(length, 0.1), rate)
    assert listen([cut]).parts[""]["recordings"]["read"] == 1


@pytest.mark.parametrize("num_jobs", [1, 3])
def test_unreadable_recordings_are_findings(tmp_path, num_jobs):
    cuts = [*sound_cuts(tmp_path), spoken_cut(tmp_path, "nan", 6, np.append(samples_of(6), np.nan))]
    (tmp_path / "audio/c0.wav").unlink()
    (tmp_path / "audio/c2.wav").write_text("<html>Not found</html>")
    (tmp_path / "audio/c3.wav").write_bytes((tmp_path / "audio/c3.wav").read_bytes()[:9000])
    report = listen(cuts, num_jobs=num_jobs, write_clean=tmp_path / "clean.jsonl")
    assert found(report) == {"unreadable_recording": ("error", ["c0", "c2", "c3", "nan"])}
    assert "c2.wav" in report.findings[0].cases[1]["detail"]
    assert list(CutSet.from_file(tmp_path / "clean.jsonl").ids) == ["c1", "c4", "c5"]
    report.write_html(tmp_path / "page.html")


def test_threads_change_nothing_even_where_the_manifest_breaks_off(tmp_path):
    cuts = sound_cuts(tmp_path)
    CutSet.from_cuts(cut.with_id(f"{cut.id}-{n}") for n in range(25) for cut in cuts).to_file(tmp_path / "cuts.jsonl")
    (tmp_path / "cuts.jsonl").write_bytes((tmp_path / "cuts.jsonl").read_bytes()[:-50])
    one, many = (analyze(tmp_path, audio=True, num_jobs=jobs) for jobs in (1, 3))
    assert one.to_dict() == many.to_dict() and one.samples == 149
    assert {each.check: each.count for each in one.findings} == {"damaged_file": 0, "duplicate_recording": 143}


def test_audio_in_tars_in_memory_and_in_long_files(tmp_path):
    cuts = sound_cuts(tmp_path, 3)
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        archive.add(tmp_path / "audio/c0.wav", "c0.wav")
    cuts[0].recording.sources = [AudioSource("url", [0], f"{tmp_path}/shard.tar/c0.wav")]
    cuts[1] = cuts[1].move_to_memory()
    long = spoken_cut(tmp_path, "long", 0, np.pad(speech(60, RATE, start=60), (0, 5 * RATE)))
    long.supervisions = []
    report = listen([cuts[0], cuts[1], cuts[2].pad(duration=20, preserve_id=True), long], thresholds={"too_long": 70})
    assert found(report) == {"missing_text": ("warning", ["long"]), "trailing_silence": ("warning", ["long"])}
    assert report.parts[""]["recordings"]["read"] == 4


def test_answers_with_codes_and_no_audio_are_passed_over(drafts, tmp_path):
    answers = CutSet.from_cuts(fastcopy(cut, recording=None) for cut in kit.store(drafts, tmp_path))
    questions = CutSet.from_cuts(sound_cuts(tmp_path))
    report = analyze(questions, answers, audio=True, thresholds={"speaking_rate": 4})
    assert report.findings == [] and report.left_out == [] and "6 samples have none" in str(report)


def test_a_recording_that_was_replaced_after_extraction(tmp_path, snac):
    cuts = [spoken_cut(tmp_path, f"c{i}", 1, speech(2, RATE, start=10 * i)) for i in range(3)]
    extract(CutSet.from_cuts(cuts), {"codes": snac}, tmp_path / "out")
    (tmp_path / "audio/c0.wav").touch()
    other = io.BytesIO()
    soundfile.write(other, speech(2, RATE, start=40), RATE, "FLOAT", format="WAV")
    (tmp_path / "audio/c1.wav").write_bytes(other.getvalue())
    for audio in (False, True):
        report = analyze(tmp_path / "out", audio=audio, allow_untrained=True)
        assert found(report)["changed_recording"] == ("error", ["c1"])
