"""One training loop for pretraining and fine-tuning, and what surrounds it."""
