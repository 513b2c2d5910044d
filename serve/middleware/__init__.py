"""Authentication, request limits, metrics and the audit of rejected requests."""
