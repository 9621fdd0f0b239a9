"""Runs a job on a Ray cluster, under Slurm, or on Kubernetes."""
