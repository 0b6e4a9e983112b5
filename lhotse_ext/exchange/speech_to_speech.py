"""Pairs of cuts as speech-to-speech ``.pt`` lists, and such lists as a folder in the form that ``extract`` writes."""

import glob
import io
import os
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse import Features, MonoCut, SupervisionSegment
from lhotse.cut import Cut
from lhotse.supervision import AlignmentItem

from lhotse_ext.datasets import interleaving
from lhotse_ext.datasets.codes import DEFAULT_FIELD, codec_of
from lhotse_ext.datasets.pt_lists import ORIGINAL, Content, load_pt_list, read_codes, read_features
from lhotse_ext.errors import ConfigError, DataError
from lhotse_ext.exchange.outcome import Outcome, mostly_shared, saved_by_an_export
from lhotse_ext.extractors.registry import publishable
from lhotse_ext.faults.fields import check_usable, load_usable
from lhotse_ext.faults.leaks import HeldOut
from lhotse_ext.faults.models import OneModel
from lhotse_ext.faults.transcripts import optional_transcript
from lhotse_ext.files import refuse_to_replace, replacing, user_path, write_jsonl, writing_in
from lhotse_ext.models.text_tokenizer import TextTokenizer
from lhotse_ext.store import fields
from lhotse_ext.store.fields import load_field
from lhotse_ext.store.folder import cut_manifests, job_path, manifest_path, rejections_path, write_fields
from lhotse_ext.store.parts import SIDES
from lhotse_ext.store.provenance import Provenance
from lhotse_ext.store.shards import ready_made_shard, store_arrays

# Bytes that torch.save adds to a file and to each tensor, with room to spare.
_FILE_OVERHEAD, _TENSOR_OVERHEAD = 2048, 400
_UNKNOWN = {"model": None, "weights": None}  # The file does not say what made these arrays.
_WHISPER_SHIFT = 0.02
_WHISPER = Provenance({"extractor": "whisper", **_UNKNOWN, "frame_shift": _WHISPER_SHIFT})
_ORIGINAL = Provenance({"extractor": None, **_UNKNOWN, "frame_shift": None})
_SHARD_BYTES = 256 << 20


def export_speech_to_speech(
    questions: Iterable[Cut],
    answers: Iterable[Cut],
    output: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    max_bytes: int | None = None,
    field: str = DEFAULT_FIELD,
    held_out: HeldOut | None = None,
    overwrite: bool = False,
) -> Outcome:
    """Write one dict for each pair, in the questions' order. A pair that cannot be used is named and left out.

    Of these keys, only the embeddings and the audio are always there:

    - ``whisper_features``: the question's embeddings, ``(frames, width)``, in their stored precision;
    - ``snac_tokens``: the answer's audio: int64, 7 a frame, with Orpheus's offsets. Any other codec has
      ``audio_tokens``, in the layout ``orpheus``, and its provenance as ``codec``;
    - ``id``, ``text`` and ``answer``: the pair's id and its two transcripts;
    - ``text_tokens``: the answer's int64 token ids;
    - ``word_alignments``: its words, as dicts of ``word``, ``start_frame``, ``end_frame`` (exclusive) and ``tokens``;
    - ``untrained``: True, only if the codes come from untrained weights.

    :param questions: cuts with the field ``whisper``.
    :param answers: cuts with codes and the same ids, in any order.
    :param output: a ``.pt`` file. Its items are all in memory while it is written.
    :param tokenizer: makes ``text_tokens`` and each word's ``tokens``. Without one, stored tokens are written.
    :param max_bytes: split into files of at most this size, ``NAME-00000.pt`` and so on. An item that is larger
        gets a file of its own.
    :param field: the answers' field of codes.
    :param held_out: if the pairs are for training, the recordings to leave out.
    :param overwrite: replace the output even if it is not an export of these pairs.
    """
    output = user_path(output)
    if output.suffix not in (".pt", ".pth"):
        raise ConfigError(f"{output} must end in .pt.")
    pairs = _joined(questions, answers)
    earlier = _parts_of(output) if max_bytes else [output] if output.exists() else []
    is_ours = not overwrite and _hold_the_same_pairs(earlier, pairs, field)
    refuse_to_replace(earlier, lambda _: is_ours, overwrite)
    text_tokenizer = None if tokenizer is None else TextTokenizer(tokenizer)
    outcome, models = Outcome(), OneModel()

    def items() -> Iterator[dict[str, Any]]:
        for question, answer in pairs:
            with outcome.item(question.id):
                codec_of(answer, field)
                for cut, name in ((question, "whisper"), (answer, field)):
                    check_usable(cut, name)
                    models.check(cut, name)
                    if held_out:
                        held_out.check(cut)
                yield _item(question, answer, field, text_tokenizer)
        outcome.require_any(0 if overwrite else sum(len(load_pt_list(path)) for path in earlier))

    # No file takes its name until all are written, so a failure leaves an earlier export whole.
    with writing_in(output.parent), ExitStack() as finished:
        for number, part in enumerate(_parts(items(), max_bytes) if max_bytes else [list(items())]):
            outcome.files.append(output.with_stem(f"{output.stem}-{number:05d}") if max_bytes else output)
            scratch = finished.enter_context(replacing(outcome.files[-1]))
            try:
                with scratch.open("wb") as file:  # torch cannot open a name that is not UTF-8.
                    torch.save(part, file)
            except RuntimeError as error:  # This is how torch reports a full disk.
                raise OSError(str(error).partition("\n")[0]) from error
    for path in set(earlier) - set(outcome.files):  # The further parts of a longer export would be read as data.
        path.unlink()
    return outcome


def _parts_of(output: Path) -> list[Path]:
    """The files that an export with a size limit has left for ``output``."""
    return sorted(output.parent.glob(f"{glob.escape(output.stem)}-{'[0-9]' * 5}{output.suffix}"))


def _hold_the_same_pairs(paths: list[Path], pairs: list[tuple[Cut, Cut]], field: str) -> bool:
    """Whether ``paths`` are an export of these pairs, going by their ids and texts or else by their codes."""

    def codes_of(answer: Cut) -> int | None:
        with suppress(DataError):  # The export names that pair.
            return hash(load_field(answer, field).astype(np.int64).tobytes())
        return None

    if not all(path.is_file() and saved_by_an_export(path) for path in paths):
        return False
    old_labels, old_codes = [], []
    try:
        for item in (item for path in paths for item in load_pt_list(path)):
            old_labels.append((str(item.get("id")), str(item.get("answer"))))
            old_codes.append(hash(read_codes(item)[0].astype(np.int64).tobytes()))
    except DataError:
        return False
    labels = ((answer.id, " ".join(each.text or "" for each in answer.supervisions).strip()) for _, answer in pairs)
    return mostly_shared(labels, old_labels) or mostly_shared((codes_of(answer) for _, answer in pairs), old_codes)


def _joined(questions: Iterable[Cut], answers: Iterable[Cut]) -> list[tuple[Cut, Cut]]:
    """Each question with the answer that has its id."""
    asked, answered = _by_id(questions, "question"), _by_id(answers, "answer")
    _refuse_unpaired([cut_id for cut_id in asked if cut_id not in answered], "question", "answer")
    _refuse_unpaired([cut_id for cut_id in answered if cut_id not in asked], "answer", "question")
    return [(question, answered[cut_id]) for cut_id, question in asked.items()]


def _by_id(cuts: Iterable[Cut], side: str) -> dict[str, Cut]:
    found: dict[str, Cut] = {}
    for cut in cuts:
        if cut.id in found:
            raise DataError(f"Two {side}s have the id {cut.id!r}. Give each pair an id of its own.")
        found[cut.id] = cut
    return found


def _refuse_unpaired(ids: list[str], side: str, other: str) -> None:
    if ids:
        raise DataError(
            f"{len(ids):,} {side}(s) have no {other} with the same id, such as {', '.join(ids[:5])}. "
            "Add those, or filter both sides to the ids that they share."
        )


def _item(question: Cut, answer: Cut, field: str, tokenizer: TextTokenizer | None) -> dict[str, Any]:
    codec = publishable(codec_of(answer, field))
    features = torch.from_numpy(load_usable(question, "whisper"))
    tokens, by_word = interleaving.text_tokens(answer, tokenizer) or ([], None)
    interleaving.check_word_times(answer)
    words, by_word = interleaving.aligned_words(answer, field), by_word or []
    texts = optional_transcript(question), optional_transcript(answer)
    content = Content(load_usable(answer, field), codec, *texts, tokens, words, by_word)
    if ORIGINAL in answer.custom:
        original = torch.load(io.BytesIO(load_field(answer, ORIGINAL).tobytes()), weights_only=True)
        form = original["whisper_features"]
        features = features.to(form.dtype).reshape(*form.shape[:-2], *features.shape)
        # Lhotse renames a cut but not its features, so those still have the id that the import gave.
        renamed = {"id": answer.id} if answer.has_features and answer.features.recording_id != answer.id else {}
        return content.in_place_of(original) | {"whisper_features": features} | renamed
    # Other aligners list pauses as words without text.
    content.words = [word for word in words if word.word.strip()]
    content.word_tokens = [each for each, word in zip(by_word, words, strict=False) if word.word.strip()]
    mark = {"untrained": True} if codec.untrained else {}
    return {"id": question.id, "whisper_features": features, **content.to_dict(), **mark}


def _parts(items: Iterable[dict[str, Any]], max_bytes: int) -> Iterator[list[dict[str, Any]]]:
    part: list[dict[str, Any]] = []
    total = _FILE_OVERHEAD
    for item in items:
        size = _size(item)
        if part and total + size > max_bytes:
            yield part
            part, total = [], _FILE_OVERHEAD
        part.append(item)
        total += size
    yield part


def _size(value: Any) -> int:
    """An upper bound on the bytes that ``value`` takes in a file."""
    if isinstance(value, torch.Tensor):
        return value.untyped_storage().nbytes() + _TENSOR_OVERHEAD
    if isinstance(value, dict):
        return _size([*value, *value.values()])
    if isinstance(value, list | tuple):
        return 16 + sum(map(_size, value))
    return len(pickle.dumps(value, protocol=2)) + 8


def import_speech_to_speech(
    files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], output_dir: str | os.PathLike[str]
) -> Outcome:
    """Write the items of ``files`` as the parts ``source`` and ``target`` of a new dataset in ``output_dir``.

    The cuts have fields but no recordings, and last as long as their frames. Exporting them gives the same items
    again. An item that does not have the layout is left out and listed in ``rejected.jsonl``.
    """
    paths = [user_path(each) for each in ([files] if isinstance(files, str | os.PathLike) else files)]
    folder = user_path(output_dir).resolve()
    outcome = Outcome([manifest_path(folder, side) for side in SIDES])
    pairs: dict[str, tuple[MonoCut, MonoCut]] = {}
    with writing_in(folder):
        _take_folder(folder, outcome.files)
        shards = _Shards(folder)
        for path in paths:
            for index, item in enumerate(load_pt_list(path)):
                with outcome.item(f"{path}, item {index}"):
                    cut_id = _free_id(item.get("id"), f"{path.stem}-{index:06d}", pairs)
                    pairs[cut_id] = _pair(cut_id, item, shards)
        outcome.require_any()
        shards.commit()
        for side, manifest in enumerate(outcome.files):
            write_jsonl(manifest, (pair[side].to_dict() for pair in pairs.values()))
        outcome.list_left_out(folder)
        write_fields(folder, shards.provenance)
    return outcome


def _take_folder(folder: Path, manifests: list[Path]) -> None:
    """Refuse a folder that holds a dataset, and clear away what an interrupted import left in it."""
    pattern = ready_made_shard(folder, "imported-*")
    abandoned = list(pattern.parent.glob(pattern.name))
    if abandoned:  # The import may have got as far as its manifests.
        abandoned += manifests
    present = [job_path(folder), rejections_path(folder), *cut_manifests(folder).values()]
    for path in present:
        if path.exists() and path not in abandoned:
            raise ConfigError(f"{path} exists already. Import into a new folder.")
    for path in abandoned:
        path.unlink(missing_ok=True)


class _Shards:
    """Puts arrays into files of a bounded size, and attaches them to cuts.

    :ivar provenance: that of each field so far.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.provenance: dict[str, dict[str, Any]] = {}
        self._begin()

    def _begin(self) -> None:
        self._path = ready_made_shard(self._folder, f"imported-{uuid.uuid4().hex}")
        self._arrays: dict[str, np.ndarray] = {}
        self._bytes = 0

    def attach(self, cut: MonoCut, name: str, array: np.ndarray, provenance: Provenance) -> MonoCut:
        if self._bytes >= _SHARD_BYTES:
            self.commit()
        key = f"{name}-{len(self._arrays)}"
        self._arrays[key] = array
        self._bytes += array.nbytes
        self.provenance.setdefault(name, provenance.to_dict())
        return fields.attach(cut, name, self._path, key, array.shape, provenance.to_dict())

    def commit(self) -> None:
        store_arrays(self._path, self._arrays)
        self._begin()


def _free_id(own: Any, positional: str, taken: Mapping[str, Any]) -> str:
    cut_id = own if isinstance(own, str) and own else positional
    while cut_id in taken:
        cut_id += f"-{len(taken)}"
    return cut_id


def _pair(cut_id: str, item: Mapping[str, Any], shards: _Shards) -> tuple[MonoCut, MonoCut]:
    features, content = read_features(item), Content.read(item)
    field, shift = _field_name(content.codec), content.codec.entries["frame_shift"]
    question = _cut(cut_id, len(features) * _WHISPER_SHIFT, content.question)
    answer = _cut(cut_id, len(content.codes) * shift, content.answer)
    if content.words:
        words = [AlignmentItem(word, start * shift, (end - start) * shift) for word, start, end in content.words]
        answer.supervisions[0].alignment = {"word": words}
    tokens = {"text_tokens": content.text_tokens, "word_tokens": content.word_tokens}
    answer.custom = {name: value for name, value in tokens.items() if value}
    if content.text_tokens and content.answer:  # So that the tokens are known to be stale if the text changes.
        answer.custom["tokenized_text"] = content.answer

    # Cuts have no place for unknown keys, data types or lists that might be tensors, so the dict itself is kept.
    original = io.BytesIO()
    torch.save(_compact({**item, "whisper_features": item["whisper_features"][..., :0, :]}), original)
    answer = shards.attach(answer, ORIGINAL, np.frombuffer(original.getbuffer(), np.uint8), _ORIGINAL)
    question = shards.attach(question, "whisper", features, _WHISPER)
    mark = {"untrained": True} if item.get("untrained") is True else {}
    answer = shards.attach(answer, field, content.codes, Provenance({**content.codec.entries, **mark}))
    return _with_features(question, "whisper", 16000), _with_features(answer, field, 24000)


def _field_name(codec: Provenance) -> str:
    """The codec's own name, if a field can have that."""
    try:
        fields.check_name(codec.extractor or "")
    except ConfigError:
        return "codes"
    return str(codec.extractor)


def _with_features(cut: MonoCut, name: str, sampling_rate: int) -> MonoCut:
    """Lhotse cannot time a cut that has neither a recording nor features, so the field is its features too."""
    array = cut.custom[name].array
    cut.features = Features(
        type=name,
        num_frames=array.shape[0],
        num_features=array.shape[1],
        frame_shift=Provenance.of(cut, name).frame_shift,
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
    """Copy the tensors in ``value``, because saving a view would save the whole tensor that it is cut from."""
    if isinstance(value, dict):
        return {key: _compact(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_compact, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value
