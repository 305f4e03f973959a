"""Recorded responses, from the files that people have."""
