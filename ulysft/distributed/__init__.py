"""Starts the ranks, lets them agree, and watches over them. Read `ranks` first."""
