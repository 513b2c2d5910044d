"""The Parquet feature store, and erasure tracking within it."""
