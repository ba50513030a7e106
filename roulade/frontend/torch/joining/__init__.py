"""Traces from every state and at other sizes, joined into one `Program` for each method."""
