"""Evaluation of an external system, from its scores or embeddings."""
