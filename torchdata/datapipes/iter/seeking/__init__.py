"""Pipes that can start anywhere in an epoch, under any number of ranks and workers."""
