"""Zip, rar and compressed files."""
