"""DataLoader2 and its reading services."""
