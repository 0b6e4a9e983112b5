"""Measuring recordings, in one pass that costs a fraction of decoding them.

``contours`` reduces the samples to a few numbers for every 10 ms. From those ``levels`` takes a clip's measurements,
and ``landmarks`` and ``fingerprints`` its fingerprint. ``measuring`` does all that for one clip, ``threads`` spreads
the clips over the cores, and ``copies`` compares their fingerprints. Importing these modules loads numba.
"""
