"""Tar archives and WebDataset samples."""

__all__: list[str] = []
