"""Responses in electrophysiology."""
