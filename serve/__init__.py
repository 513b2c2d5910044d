"""The HTTP interface and its Ray Serve deployment."""
