"""Ray tasks, Tune sweeps and Train workers."""
