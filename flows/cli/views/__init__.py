"""The text form of each command's result."""
