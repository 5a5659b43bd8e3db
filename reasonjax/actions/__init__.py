"""What a model can do inside its thought (arXiv 2502.13475)."""
