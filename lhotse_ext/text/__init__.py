"""Text as models see it: rules about transcripts, a vocabulary of characters, and token layouts."""
