"""API keys, and the verification, export and redaction of the audit log."""
