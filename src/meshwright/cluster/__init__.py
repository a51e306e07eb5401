"""The machines that a job runs on: their description, presets, importers, and where each rank is placed."""
