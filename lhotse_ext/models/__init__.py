"""Model weights and fast forward passes. Nothing here knows of Lhotse."""
