"""Listing, reading and saving files, local and remote."""
