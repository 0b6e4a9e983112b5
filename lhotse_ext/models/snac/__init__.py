"""The SNAC codec: loading, two encoders that give the same codes, and the frame layout."""

import warnings

with warnings.catch_warnings():
    # Importing snac makes torch warn about snac's own source, which a user can do nothing about.
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")
    import snac  # noqa: F401
