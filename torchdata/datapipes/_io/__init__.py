"""Streams, files and their errors: what several families of pipes share. It defines no pipe."""
