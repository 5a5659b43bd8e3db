"""Estimates of what a layout will cost, and timings of what it does cost."""
