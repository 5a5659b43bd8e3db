"""Ways to see a run: one self-contained page, and optional experiment trackers."""
