"""Loading a model through transformers, quietly, and refusing one whose weights are incomplete."""

from collections.abc import Collection
from typing import Any

import safetensors
import torch

from lhotse_ext.models.sources import ModelSource


def load_pretrained(model_type: Any, source: ModelSource, unused: Collection[str] = (), **options: Any) -> Any:
    """``model_type.from_pretrained``, in float32 and ready for inference.

    transformers fills missing weights with random ones and only logs it. Here that is an error.

    :param unused: the last words of the names of weights that may be missing, as inference never reads them.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):  # Loading must not move the caller's random stream.
            model, loading = model_type.from_pretrained(source.location, output_loading_info=True, **options)
    except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
        raise source.error(str(error).partition("\n")[0].rstrip(".")) from error
    finally:
        logging.set_verbosity(verbosity)
    if missing := sorted(key for key in loading["missing_keys"] if key.rpartition(".")[2] not in unused):
        raise source.error(f"it lacks the weights {missing[0]}, so it was not trained for this task")
    return model.float().eval().requires_grad_(False)
