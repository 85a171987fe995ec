"""One module per family of pipes, each with a list `CASES` for the contract test."""
