"""Listing, reading and saving files, local and remote."""

__all__: list[str] = []
