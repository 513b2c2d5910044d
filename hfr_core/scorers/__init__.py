"""Scorers convert feature vectors to templates whose inner product is the score. Each kind is one module."""
