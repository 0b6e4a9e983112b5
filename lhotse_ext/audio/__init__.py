"""Opening audio files, and reading checked mono audio out of arrays and cuts."""
