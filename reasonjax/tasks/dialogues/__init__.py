"""Multi-turn dialogues with action calls: their format, and a generator over simulated services."""
