"""Settings: their schema, the presets, and users' overrides."""
