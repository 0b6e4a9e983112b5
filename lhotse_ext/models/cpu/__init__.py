"""What the compiled CPU encoders are built from: vectors, a matrix product, threads and a check on first use."""
