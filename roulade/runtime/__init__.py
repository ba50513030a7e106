"""Loads a library and calls it. Needs NumPy alone, and TVM too for a library built for the VM."""
