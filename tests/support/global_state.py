"""Process-global state that in-process tests change."""

import os
import sys
from contextlib import contextmanager


@contextmanager
def restore_global_state():
    """On exit, restore `os.environ`, and reset MLflow's URIs and active experiment if MLflow is imported."""
    environment = os.environ.copy()
    try:
        yield
    finally:
        if mlflow := sys.modules.get("mlflow"):
            mlflow.set_tracking_uri(None)
            mlflow.set_registry_uri(None)
            mlflow.tracking.fluent._active_experiment_id = None  # MLflow has no public reset
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
