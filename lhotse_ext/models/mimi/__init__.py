"""Kyutai's Mimi codec. transformers loads it, and this package runs it piece by piece."""
