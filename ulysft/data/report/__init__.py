"""Reports what a run's data holds: as statistics, as lines of a summary, and as the text of its examples."""

from ulysft.data.report.descriptions import (
    dropped_and_trimmed,
    histogram,
    reference_pass,
    summary,
    template_options,
    warn_of_reading,
)
from ulysft.data.report.example_text import KEPT, in_brackets, render, sample
from ulysft.data.report.statistics import corpus_statistics

__all__ = [
    "KEPT",
    "corpus_statistics",
    "dropped_and_trimmed",
    "histogram",
    "in_brackets",
    "reference_pass",
    "render",
    "sample",
    "summary",
    "template_options",
    "warn_of_reading",
]
