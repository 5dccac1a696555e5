"""Keeping a run's folder and its journal in agreement."""
