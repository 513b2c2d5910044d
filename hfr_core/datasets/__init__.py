"""Manifests, protocols, importers and synthetic faces."""
