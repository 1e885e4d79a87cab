"""`scan`, unrolled as a nest of regions or rolled as a program."""
