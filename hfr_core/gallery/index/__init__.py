"""The in-memory template index of a release."""
