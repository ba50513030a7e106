"""Chooses each task's schedule: from stored records, and by tuning within a budget."""

from .choices import Choice, choose_schedules
from .tuning import Tuning
from .workload import Inference
