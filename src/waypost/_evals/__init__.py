"""Evaluations: a suite of tasks, each attempted in episodes of its own and scored."""
