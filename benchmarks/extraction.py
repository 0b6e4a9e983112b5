"""The table of extraction speeds: ``python -m benchmarks.extraction``."""

from functools import partial

from benchmarks import snac_encoder, stored_fields, whisper_encoder, whole_command
from benchmarks.tables import print_speeds

if __name__ == "__main__":
    print_speeds(
        snac_encoder.one_core,
        snac_encoder.two_cores,
        *(partial(whisper_encoder.smaller, size) for size in whisper_encoder.SMALLER),
        whisper_encoder.large,
        whole_command.two_cores,
        stored_fields.one_core,
    )
