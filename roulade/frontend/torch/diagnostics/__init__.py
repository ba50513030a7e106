"""Errors from tracing, in the user's terms: at which line, why, and what to do."""
