"""Collectives and `shard_map`, whose derivatives of any order are those of one process."""
