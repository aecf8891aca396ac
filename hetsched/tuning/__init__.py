"""Searching a space of variants for the fastest one that is right."""
