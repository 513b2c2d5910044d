"""The Prefect server, flows and tasks."""
