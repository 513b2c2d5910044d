"""Tests of several modules together, on real databases and servers."""
