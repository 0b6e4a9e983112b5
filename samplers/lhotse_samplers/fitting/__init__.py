"""Finding the limit that fits the memory: ``search`` runs ``trials`` of the ``worst_batches`` on all ranks."""
