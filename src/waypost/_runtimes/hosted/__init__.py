"""Sandboxes on another machine: all that a `Runtime`, which only runs commands and moves files, leaves to waypost."""
