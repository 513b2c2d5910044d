"""Format 1 (hfr 0.3.0): SQLite only, unencrypted, without an audit log.

This is the base revision. It has no `upgrade`, because an empty database is created directly in the latest format.
"""

from sqlalchemy import column, table

revision = "1"
down_revision = None

photos = table("photos", *map(column, ("id", "subject", "sha256", "name", "landmarks", "cropped", "attributes")))
files = table("files", column("photo"), column("content"))
templates = table("templates", column("photo"), column("release"), column("vector"))
live = table("live", column("id"), column("release"), column("revision"))
keys = table("keys", column("name"), column("role"), column("sha256"))
