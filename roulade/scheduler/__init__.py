"""Chooses each task's schedule: from stored records, and by tuning within a budget."""

from .choices import Choice, choose_schedules
from .inference import Inference
from .levels import budgets_for
from .tuning import Tuning
