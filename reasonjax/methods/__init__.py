"""Training methods, one a file. Each collects a batch and gives a per-token loss."""
