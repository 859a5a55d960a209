"""Turns raw examples into token ids and labels. Read `labels` first."""
