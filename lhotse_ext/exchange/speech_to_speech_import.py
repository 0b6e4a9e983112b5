"""Speech-to-speech ``.pt`` lists as a folder of paired cuts, in the form that ``extract`` writes."""

import io
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse import Features, MonoCut, SupervisionSegment
from lhotse.supervision import AlignmentItem

from lhotse_ext.errors import ConfigError
from lhotse_ext.exchange.outcome import Outcome
from lhotse_ext.exchange.speech_to_speech_item import ORIGINAL, Content, read_features
from lhotse_ext.files import replacing, user_path, write_jsonl, writing_in
from lhotse_ext.store import fields
from lhotse_ext.store.folder import manifest_path
from lhotse_ext.store.hdf5 import ArrayFile
from lhotse_ext.store.parts import SIDES
from lhotse_ext.store.pt_lists import load_pt_list
from lhotse_ext.text.tokens import ORPHEUS, SNAC_FRAME_RATE

_UNKNOWN = {"model": None, "weights": None}  # The file does not say what made its arrays.
_PROVENANCE: dict[str, dict[str, Any]] = {
    "whisper": {"extractor": "whisper", **_UNKNOWN, "frame_shift": 0.02},
    "snac": {
        "extractor": "snac",
        **_UNKNOWN,
        "frame_shift": 1 / SNAC_FRAME_RATE,
        "codebook_size": ORPHEUS.codebook_size,
    },
    ORIGINAL: {"extractor": None, **_UNKNOWN, "frame_shift": None},
}
_SHARD_BYTES = 256 << 20


def import_speech_to_speech(
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str]
) -> Outcome:
    """Write the items of ``files`` as ``cuts_source.jsonl.gz`` and ``cuts_target.jsonl.gz`` in ``output_dir``.

    The cuts have fields but no recordings, and last as long as their frames. Exporting them gives the same items
    again. An item that does not have the layout is left out and listed in ``rejected.jsonl``.
    """
    paths = [user_path(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
    folder = user_path(output_dir).resolve()
    outcome = Outcome([manifest_path(folder, side) for side in SIDES])
    if taken := next((path for path in (folder / "job.json", *outcome.files) if path.exists()), None):
        raise ConfigError(f"{taken} exists already. Import into a new folder.")
    pairs: dict[str, tuple[MonoCut, MonoCut]] = {}
    with writing_in(folder):
        shards = _Shards(folder / "shards" / "imported")
        for path in paths:
            for index, item in enumerate(load_pt_list(path)):
                with outcome.item(f"{path}, item {index}"):
                    cut_id = _free_id(item.get("id"), f"{path.stem}-{index:06d}", pairs)
                    pairs[cut_id] = _pair(cut_id, item, shards)
        outcome.require_any()
        shards.commit()
        outcome.list_left_out(folder)
        with replacing(folder / "job.json") as scratch:
            scratch.write_text(json.dumps({"format": fields.FORMAT, "fields": _PROVENANCE}, indent=2) + "\n")
            for side, manifest in enumerate(outcome.files):
                write_jsonl(manifest, (pair[side].to_dict() for pair in pairs.values()))
    return outcome


class _Shards:
    """Puts arrays into HDF5 files of a bounded size, and attaches them to cuts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for abandoned in folder.glob("*.h5"):  # Of an import that was interrupted before its manifests.
            abandoned.unlink()
        self._begin()

    def _begin(self) -> None:
        self._file, self._path, self._bytes = ArrayFile(), self._folder / f"{uuid.uuid4().hex}.h5", 0

    def attach(self, cut: MonoCut, name: str, array: np.ndarray) -> MonoCut:
        if self._bytes >= _SHARD_BYTES:
            self.commit()
        key = f"{name}-{self._bytes}"
        self._file.add(key, array)
        self._bytes += array.nbytes
        return fields.attach(cut, name, self._path, key, array.shape, _PROVENANCE[name])

    def commit(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        with replacing(self._path) as scratch:
            scratch.write_bytes(self._file.close())
        self._begin()


def _free_id(own: Any, positional: str, taken: Mapping[str, Any]) -> str:
    cut_id = own if isinstance(own, str) and own else positional
    while cut_id in taken:
        cut_id += f"-{len(taken)}"
    return cut_id


def _pair(cut_id: str, item: Mapping[str, Any], shards: _Shards) -> tuple[MonoCut, MonoCut]:
    features, content = read_features(item), Content.read(item)
    question = _cut(cut_id, len(features) * _PROVENANCE["whisper"]["frame_shift"], content.question)
    answer = _cut(cut_id, len(content.codes) / SNAC_FRAME_RATE, content.answer)
    if content.words:
        words = [
            AlignmentItem(word, start / SNAC_FRAME_RATE, (end - start) / SNAC_FRAME_RATE)
            for word, start, end in content.words
        ]
        answer.supervisions[0].alignment = {"word": words}
    tokens = {"text_tokens": content.text_tokens, "word_tokens": content.word_tokens}
    answer.custom = {name: value for name, value in tokens.items() if value}
    if content.text_tokens and content.answer:  # So that the tokens are known to be stale if the text changes.
        answer.custom["tokenized_text"] = content.answer

    # Cuts have no place for unknown keys, data types or lists that might be tensors, so the dict itself is kept.
    original = io.BytesIO()
    torch.save(_compact({**item, "whisper_features": item["whisper_features"][..., :0, :]}), original)
    answer = shards.attach(answer, ORIGINAL, np.frombuffer(original.getbuffer(), np.uint8))
    question, answer = (shards.attach(question, "whisper", features), shards.attach(answer, "snac", content.codes))
    if item.get("untrained") is True:
        answer.custom["snac_info"]["untrained"] = True
    return _with_features(question, "whisper", 16000), _with_features(answer, "snac", 24000)


def _with_features(cut: MonoCut, name: str, sampling_rate: int) -> MonoCut:
    """Lhotse cannot time a cut that has neither a recording nor features, so the field is its features too."""
    array = cut.custom[name].array
    cut.features = Features(
        type=name,
        num_frames=array.shape[0],
        num_features=array.shape[1],
        frame_shift=_PROVENANCE[name]["frame_shift"],
        sampling_rate=sampling_rate,
        start=0.0,
        duration=cut.duration,
        storage_type=array.storage_type,
        storage_path=array.storage_path,
        storage_key=array.storage_key,
        recording_id=cut.id,
        channels=0,
    )
    return cut


def _cut(cut_id: str, duration: float, text: str) -> MonoCut:
    duration = round(duration, 8)
    return MonoCut(cut_id, 0.0, duration, 0, [SupervisionSegment(cut_id, cut_id, 0.0, duration, text=text or None)])


def _compact(value: Any) -> Any:
    """``value`` with copies of its tensors. Saving a view would save all of the tensor that it is cut from."""
    if isinstance(value, dict):
        return {key: _compact(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_compact, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
