"""Formulas: arrays in, arrays out, and no mean taken inside."""
