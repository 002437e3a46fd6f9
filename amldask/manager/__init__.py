"""DaskManager: a map that survives hung and crashing items, and resumes."""
