"""Rewind and fork. Both are a record whose parent is an earlier checkpoint."""
