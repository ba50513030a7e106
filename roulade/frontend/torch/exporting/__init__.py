"""One call through `torch.export`, and the checks and rewrites that make it a `Trace`."""
