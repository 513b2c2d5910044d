"""One Alembic revision for each gallery format. A released revision is never changed."""
