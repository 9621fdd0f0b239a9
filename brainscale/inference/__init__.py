"""Trained models outside the run that made them."""
