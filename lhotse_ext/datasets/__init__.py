"""Datasets that turn a batch of cuts into a training batch, as Lhotse's do."""
