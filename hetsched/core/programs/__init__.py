"""Whole programs on pools of equal cards or cores, however many of those there are."""
