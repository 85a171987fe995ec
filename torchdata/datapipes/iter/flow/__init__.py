"""Pipes that move items between threads, processes and ranks."""
