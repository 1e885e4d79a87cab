"""Writing the tape. For each op, the recorder decides, runs and commits."""
