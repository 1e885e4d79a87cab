"""The tape engine: record a region's ops once, and replay the ones that a backward pass needs."""
