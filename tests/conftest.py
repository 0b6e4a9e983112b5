from functools import cache

import pytest

from lhotse_ext import (
    MimiExtractor,
    MimiExtractorConfig,
    SnacExtractor,
    SnacExtractorConfig,
    WhisperExtractor,
    WhisperExtractorConfig,
)
from tests.support import speech, write_cuts, write_whisper


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test inherits a rank from the job that runs it, or fills the user's index cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID"):
            patch.delenv(name, raising=False)
        patch.setenv("LHOTSE_SAMPLERS_CACHE", str(tmp_path_factory.mktemp("index-cache")))
        yield


@pytest.fixture(scope="session")
def snac_checkpoint(tmp_path_factory):
    """The folder of an untrained model with a released encoder. A narrow decoder keeps it quick to load."""
    from lhotse_ext.models.snac.untrained import ARCHITECTURES, write_untrained_checkpoint

    @cache
    def checkpoint(rate=24000, seed=0):
        config = ARCHITECTURES[rate] | {"decoder_dim": 64}
        return write_untrained_checkpoint(tmp_path_factory.mktemp("snac"), speech(3, rate), config, seed)

    return checkpoint


@pytest.fixture(scope="session")
def whisper_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    write_whisper(folder)
    return folder


@pytest.fixture(scope="session")
def snac(snac_checkpoint):
    return SnacExtractor(SnacExtractorConfig(snac_checkpoint(), device="cpu"))


@pytest.fixture(scope="session")
def whisper(whisper_checkpoint):
    return WhisperExtractor(WhisperExtractorConfig(whisper_checkpoint, device="cpu"))


@pytest.fixture(scope="session")
def mimi():
    """The trained model, from the hub."""
    return MimiExtractor(MimiExtractorConfig(device="cpu"))


@pytest.fixture(scope="session")
def extractors(whisper, snac):
    return {"whisper": whisper, "snac": snac}


@pytest.fixture
def cuts(tmp_path):
    """Six clips at 22,050 Hz. Lhotse would round the frame count of some down and of others up."""
    return write_cuts(tmp_path / "audio", [0.61, 1.0, 0.35, 1.283, 0.9, 0.527])
