"""Bag of visual words: PHOW descriptors, a k-means dictionary and histograms."""
