"""Measure a model on held-out problems."""
