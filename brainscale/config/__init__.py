"""Typed dataset specs and jobs."""
