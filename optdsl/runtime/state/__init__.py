"""Allocates state, keeps it, and saves and loads it."""
