"""Worker processes and the links to them. Knows nothing of reading services; `protocol` is the place to start."""
