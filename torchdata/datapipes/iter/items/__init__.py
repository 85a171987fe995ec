"""Pipes that transform, batch, combine and split items."""

__all__: list[str] = []
