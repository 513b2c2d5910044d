"""The gallery: enrolled photos, the releases that index them, search, API keys and the audit log."""

DEFAULT_TOP_K = 50  # candidates per search
DEFAULT_PAGE_SIZE = 100  # rows per page of a listing
