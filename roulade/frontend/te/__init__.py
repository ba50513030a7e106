"""Tensor expressions as nodes of the graph, for `from_te` and for custom operators."""
