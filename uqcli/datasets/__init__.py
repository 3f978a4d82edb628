"""Model inputs and their labels: catalog datasets, files and in-memory data."""
