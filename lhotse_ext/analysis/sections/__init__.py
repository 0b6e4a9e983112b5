"""The sections of the report. Each is shown every clip of a part once, and then gives its ``summary()``."""
