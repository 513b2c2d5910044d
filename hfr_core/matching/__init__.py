"""The matcher: channels, fusion, serialization and calibration."""
