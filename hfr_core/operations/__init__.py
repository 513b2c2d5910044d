"""Backup, restore, run history and the holdout policy of retraining."""
