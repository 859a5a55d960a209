"""Servers that fail for a while, and a hub whose branches move. Read retry.py first."""
