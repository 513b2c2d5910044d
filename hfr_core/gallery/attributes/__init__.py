"""Typed photo attributes, and the filters of a search."""
