"""Pipes that transform, batch, combine and split items."""
