"""Peak memory and time beside torch and JAX. From examples/, run `python -m benchmarks`."""
