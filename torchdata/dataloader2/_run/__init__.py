"""Runs one process's graph for one epoch."""
