"""Zip, rar and compressed files."""

__all__: list[str] = []
