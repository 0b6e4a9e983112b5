import pytest

from lhotse_ext.segmentation import worker
from tests.segmentation.talks import TINY


@pytest.fixture(scope="session")
def listener():
    pytest.importorskip("silero_vad")
    return worker.Listener(TINY, device="cpu")


@pytest.fixture
def heard(listener, monkeypatch):
    """The seconds of each window that Whisper is given. All runs share a model, which encodes nothing twice."""
    windows, encode, known = [], type(listener._encoder).encode_clips, vars(listener).setdefault("known", {})

    def encode_once(clips):
        for clip in clips:
            windows.append(clip.nonzero()[0][-1] / 16000)
            if clip.tobytes() not in known:
                known[clip.tobytes()] = encode(listener._encoder, [clip])[0]
        return [known[clip.tobytes()] for clip in clips]

    monkeypatch.setattr(listener._encoder, "encode_clips", encode_once)
    monkeypatch.setattr(worker, "Listener", lambda *settings: listener)
    return windows
