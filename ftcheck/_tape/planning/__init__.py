"""The adapter between a region's tape and the planners in `ftcheck._plan`."""
