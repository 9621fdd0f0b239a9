"""Splits, targets, scores and classical baselines."""
