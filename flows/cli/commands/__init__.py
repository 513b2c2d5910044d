"""The commands. Each parses its options, calls the library or a pipeline, and prints the result."""
