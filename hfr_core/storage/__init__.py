"""Locations, atomic writes, locks, hashing, versioned JSON and the workspace."""
