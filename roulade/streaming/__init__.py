"""Derives a streaming model from an offline one. See docs/streams.md."""

from .programs import streamed
