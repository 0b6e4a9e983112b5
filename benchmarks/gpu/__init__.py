"""Checking and timing the GPU paths, with no network and no trained weights."""
