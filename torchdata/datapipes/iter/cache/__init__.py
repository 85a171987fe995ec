"""Pipes that keep results, in memory or on disk."""
