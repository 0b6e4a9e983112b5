"""Making new datasets from finished ones: splitting one into parts, and merging several into one folder."""
