"""Corpora whose audio is packed into shards: Hugging Face's Parquet and Arrow files, WebDataset's and NeMo's tars.

``huggingface``, ``webdataset`` and ``nemo`` are the readers. ``shards`` and ``cards`` say which files make up each
split. Audio in a tar is read in place, and ``copies`` turns all other shards into tars. Every reader hands its rows
to ``samples``, which applies the rules of tables to them.
"""
