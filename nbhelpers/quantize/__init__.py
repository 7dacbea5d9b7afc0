"""Choosing a model's integers. Only worker processes import this, since it needs torch."""
