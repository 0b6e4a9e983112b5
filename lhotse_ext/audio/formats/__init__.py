"""What each format states about its own length, and how far libsndfile can be trusted to seek in it.

libsndfile opens most files that are cut short, joined or unfinished without an error, and gives whatever samples it
finds. So each module here compares the structure of one family of formats with the bytes that are really there.
"""
