"""The Whisper encoder: loading, and a forward pass that skips work on padding."""
