"""Turns steps into launches: which kernel, which tile, which grid. Loads without torch."""
