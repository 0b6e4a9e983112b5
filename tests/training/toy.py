"""A dataset and a model small enough to train in no time. Run as a script, it is one rank of a run."""

import sys
from pathlib import Path

import torch
from lhotse import CutSet

from lhotse_ext.audio.cut_audio import read_cut
from lhotse_ext.datasets.batching import IGNORED, CutDataset, pad
from lhotse_ext.faults.transcripts import transcript
from lhotse_ext.training import TokenModel, TrainingConfig, train
from lhotse_samplers import SingleCutSampler


class Spelling(CutDataset):
    """The bytes of each transcript, after the clip's first samples."""

    def _check(self, cut):
        transcript(cut)

    def _load(self, cut):
        return read_cut(cut, [8000])[8000][:32].reshape(-1, 8), list(transcript(cut).encode())

    def _collate(self, items):
        prefixes, texts = zip(*items, strict=True)
        return {"input_ids": pad(texts)[0], "labels": pad(texts, IGNORED)[0], "prefix": pad(prefixes, 0)[0]}


def new_model(width=16, dropout=True):
    torch.manual_seed(0)
    model = TokenModel(128, width, 1, prefix_width=8)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout) and not dropout:
            module.p = 0
    return model


def loss(model, batch):
    return model(**batch)


def wrong_bytes(model, batch):
    """A stand-in for word errors, which depends on the cuts alone."""
    return int((batch["labels"] > 110).sum()), int((batch["labels"] != IGNORED).sum())


def run(
    cuts,
    output_dir,
    model=None,
    *,
    max_cuts=2,
    shuffle=True,
    drop_last=False,
    loss=loss,
    validate=False,
    word_errors=None,
    **settings,
):
    model = model or new_model()
    sampler = SingleCutSampler(cuts, max_cuts=max_cuts, shuffle=shuffle, drop_last=drop_last)
    config = TrainingConfig(output_dir=output_dir, **{"epochs": 3, "learning_rate": 0.01} | settings)
    validation = (Spelling(), SingleCutSampler(cuts, max_cuts=max_cuts)) if validate else None
    return train(model, loss, Spelling(), sampler, config, validation=validation, word_errors=word_errors)


def weights(output_dir):
    state = torch.load(output_dir / "checkpoint.pt")["model"]
    return torch.cat([tensor.flatten() for tensor in state.values()])


def one_rank(job):
    """Train on the cuts in the job's folder, as one of the ranks that were forked for it."""
    folder = Path(job["folder"])
    cuts = CutSet.from_file(folder / "cuts.jsonl")
    model = new_model(dropout=job["dropout"])
    run(cuts, folder / job["name"], model, word_errors=wrong_bytes, **job["settings"])


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cuts = CutSet.from_file(folder / "cuts.jsonl")
    for max_steps in (2, None):  # Stopped and resumed.
        torch.distributed.is_initialized() or torch.distributed.init_process_group("gloo")
        model = new_model(dropout=False)
        run(cuts, folder / "ranks", model, max_cuts=1, shuffle=False, max_steps=max_steps, bad_cuts="skip")
    torch.distributed.destroy_process_group()
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
