"""Compares a library with its original: on which inputs, and what counts as a difference."""
