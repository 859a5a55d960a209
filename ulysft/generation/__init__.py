"""`ulysft generate`: a model's own answers to the evaluation data. Read `answers` first."""
