"""Reports what a run's data holds: as statistics, as lines of a summary, and as the text of its examples."""

from ulysft.data.report.descriptions import (
    align_labels,
    describe_data,
    describe_dropped_and_trimmed,
    describe_reference_pass,
    draw_histogram,
    log_reading_warnings,
    template_options,
)
from ulysft.data.report.example_text import EDGE_TOKENS, in_brackets, render_example, render_first_example
from ulysft.data.report.statistics import corpus_statistics

__all__ = [
    "EDGE_TOKENS",
    "align_labels",
    "corpus_statistics",
    "describe_data",
    "describe_dropped_and_trimmed",
    "describe_reference_pass",
    "draw_histogram",
    "in_brackets",
    "log_reading_warnings",
    "render_example",
    "render_first_example",
    "template_options",
]
