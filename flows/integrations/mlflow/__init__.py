"""MLflow tracking, the model registry and the local database."""
