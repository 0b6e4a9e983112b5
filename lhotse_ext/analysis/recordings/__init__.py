"""Measuring recordings, in one pass that costs a fraction of decoding them.

``contours`` reduces the samples to a few numbers for every 10 ms, with the loops in ``kernels``. From those
``measuring`` takes a clip's measurements and ``fingerprints`` its fingerprint, which ``copies`` compares
with the loops in ``comparing``. ``threads`` spreads the work. Importing these modules loads numba.
"""
