"""Sound data in every input form, written without the product's own constants, for faults to be planted in."""

import math

import numpy as np
import torch
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment
from lhotse.supervision import AlignmentItem

from lhotse_ext.store import fields
from lhotse_ext.store.shards import store_arrays

WHISPER = {"extractor": "whisper", "model": "openai/whisper-tiny", "weights": "a", "frame_shift": 0.02, "layer": 4}
SNAC = {"extractor": "snac", "model": "s", "weights": "b", "frame_shift": 2048 / 24000, "codebook_size": 4096}
TEXT = "Air scatters blue light most."
COUNT = 6


def orpheus_ids(codes):
    return torch.tensor([int(code) + 128266 + 4096 * slot for frame in codes for slot, code in enumerate(frame)])


def pt_items():
    """Item ``i`` has ``30 + i`` frames, and five words of five frames that are one frame apart."""
    random = np.random.default_rng(0)
    return [
        {
            "whisper_features": torch.from_numpy(random.standard_normal((20 + i, 1280), np.float32)),
            "snac_tokens": orpheus_ids(random.integers(4096, size=(30 + i, 7))),
            "text": "Why is the sky blue?",
            "answer": TEXT,
            "text_tokens": torch.arange(10),
            "word_alignments": [
                {"word": word, "start_frame": 6 * n, "end_frame": 6 * n + 5, "tokens": [2 * n, 2 * n + 1]}
                for n, word in enumerate(TEXT.split())
            ],
        }
        for i in range(COUNT)
    ]


def drafts(seed=0):
    """What ``store`` makes cuts of: ``c0``, ``c1`` and so on, which start 10 s into their recordings."""
    random = np.random.default_rng(seed)
    return [
        {
            "id": f"c{i}",
            "duration": (duration := 2 + i / 8),
            "arrays": {
                "whisper": random.standard_normal((math.ceil(duration * 50), 384)).astype(np.float16),
                "snac": random.integers(4096, size=(math.ceil(duration * 24000 / 2048), 7), dtype=np.int16),
            },
            "info": {"whisper": dict(WHISPER), "snac": dict(SNAC)},
            "text": TEXT,
            "text_tokens": list(range(7)),
            "words": [AlignmentItem(word, 10 + 0.4 * n, 0.3) for n, word in enumerate(TEXT.split())],
        }
        for i in range(COUNT)
    ]


def store(drafts, folder):
    """Cuts whose arrays are in one shard each, ``<index>.h5``. Their audio files do not exist."""
    folder.mkdir(parents=True, exist_ok=True)
    cuts = []
    for index, draft in enumerate(drafts):
        name, duration, path = draft["id"], draft["duration"], folder / f"{index}.h5"
        recording = Recording(name, [AudioSource("file", [0], str(folder / f"{index}-absent.wav"))], 16000, 320000, 20)
        words = {"word": draft["words"]} if draft["words"] else None
        supervision = SupervisionSegment(name, name, 0, duration, text=draft["text"], alignment=words)
        custom = {"text_tokens": draft["text_tokens"]} if draft["text_tokens"] else None
        cut = MonoCut(name, 10, duration, 0, [supervision], recording=recording, custom=custom)
        store_arrays(path, draft["arrays"])
        for field, array in draft["arrays"].items():
            cut = fields.attach(cut, field, path, field, array.shape, draft["info"][field])
        cuts.append(cut)
    return CutSet.from_cuts(cuts)


def found(report):
    """Each finding's check, with its severity and ids."""
    assert all(each.remedy and each.count >= len(each.ids) for each in report.findings)
    return {each.check: (each.severity, each.ids) for each in report.findings}
