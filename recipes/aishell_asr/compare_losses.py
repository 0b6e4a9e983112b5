"""Check that k2's CTC loss and torch's agree on a real batch.

k2 is built for one release of torch, so the two steps may run in different environments:

    python compare_losses.py save DATA_DIR batch.pt     # needs lhotse-ext, and prepare.py's output
    python compare_losses.py compare batch.pt           # needs only torch and k2
"""

import argparse
import runpy
import sys
from pathlib import Path

import torch

TOLERANCE = 1e-3


def save(data_dir: Path, part: str, path: Path) -> None:
    from lhotse_ext import CharacterVocabulary, LfrAsrDataset, supervision_segments
    from lhotse_ext.training import read_splits

    vocabulary = CharacterVocabulary.load(data_dir / "vocabulary.json")
    batch = LfrAsrDataset(vocabulary, training=True)[read_splits(data_dir, part)[0].subset(first=8)]
    segments, texts = supervision_segments(batch["supervisions"])
    labels = [vocabulary.encode(text) for text in texts]
    torch.save((batch["inputs"], segments, labels, len(vocabulary)), path)


def compare(path: Path) -> None:
    losses = runpy.run_path(str(Path(__file__).resolve().parents[2] / "lhotse_ext/training/ctc.py"))
    inputs, segments, labels, vocab_size = torch.load(path, weights_only=True)
    torch.manual_seed(0)
    model = torch.nn.Linear(inputs.shape[2], vocab_size)
    values, gradients = [], []
    for name in ("k2", "torch"):
        loss = losses[f"{name}_ctc_loss"](model(inputs).log_softmax(dim=-1), segments, labels)
        values.append(loss.item())
        gradients.append(torch.autograd.grad(loss, model.weight)[0])
        print(f"{name}: {loss.item():.4f}")
    differences = abs(values[0] / values[1] - 1), float(torch.dist(*gradients) / gradients[1].norm())
    print("Relative difference of the losses: {:.1e}; of their gradients: {:.1e}".format(*differences))
    if not all(difference < TOLERANCE for difference in differences):
        sys.exit("The two disagree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    steps = parser.add_subparsers(required=True, dest="step")
    saving, comparing = steps.add_parser("save"), steps.add_parser("compare")
    saving.add_argument("data_dir", type=Path)
    saving.add_argument("--part", default="train")
    for step in (saving, comparing):
        step.add_argument("path", type=Path)
    arguments = vars(parser.parse_args())
    {"save": save, "compare": compare}[arguments.pop("step")](**arguments)
