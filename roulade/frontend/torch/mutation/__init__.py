"""What a model holds between calls, and what a call changes of that and of its arguments."""
