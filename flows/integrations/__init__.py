"""Adapters for Ray, Prefect and MLflow."""
