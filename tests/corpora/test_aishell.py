import pytest
from lhotse.recipes import prepare_aishell

from lhotse_ext import DataError, prepare
from lhotse_ext.corpora import read_corpus
from tests.training.aishell import write_aishell


def described(supervisions):
    return sorted((each.id, each.text, each.speaker, each.language, each.duration) for each in supervisions)


def test_the_cuts_are_those_of_lhotses_reader(tmp_path):
    root = write_aishell(tmp_path / "download")
    expected = prepare_aishell(root.parent)
    for given in (root, root.parent, tmp_path):
        parts = read_corpus(given).parts
        assert list(parts) == ["train", "dev", "test"]
        for part, cuts in parts.items():
            assert described(cut.supervisions[0] for cut in cuts) == described(expected[part]["supervisions"])


def test_what_is_left_out_is_listed(tmp_path):
    root = write_aishell(tmp_path)
    clips = sorted(root.glob("wav/train/*/*.wav"))
    clips[0].write_bytes(b"RIFF")
    clips[1].rename(clips[1].with_name("untranscribed.wav"))
    with (root / "transcript/aishell_transcript_v0.8.txt").open("a", encoding="utf-8") as file:
        file.write(f"\n{clips[2].stem} 别的\n")
    corpus = prepare(root, tmp_path / "out")
    reasons = {each.id: each.reason for each in corpus.rejected}
    assert len(corpus.parts["train"]) == 1 and len(reasons) == 4
    assert clips[0].name in reasons[clips[0].stem]
    assert f"no {clips[1].name}" in reasons[clips[1].stem]
    assert "no transcript" in reasons["untranscribed"]
    assert "another text" in reasons[clips[2].stem]


def test_audio_that_is_still_packed_is_explained(tmp_path):
    root = write_aishell(tmp_path)
    (root / "wav").rename(tmp_path / "elsewhere")
    (root / "wav").mkdir()
    (root / "wav/S0002.tar.gz").touch()
    with pytest.raises(DataError, match="still packed"):
        read_corpus(root)
