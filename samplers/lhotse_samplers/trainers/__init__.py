"""Adapters that hand a :class:`~lhotse_samplers.ResumableDataLoader` to a training framework.

Each of the modules ``huggingface``, ``lightning`` and ``accelerate`` imports its framework, and needs the extra of the
same name. Nothing else in the package imports them.
"""
