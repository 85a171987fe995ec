"""Saves a loader's position, and finds it again by replaying the epoch."""
