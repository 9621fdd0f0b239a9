"""Targets, splits, tasks, classical models, scores and their intervals."""
