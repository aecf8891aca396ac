"""Placing whole programs that know nothing of hetsched."""
