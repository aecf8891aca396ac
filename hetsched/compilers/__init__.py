"""Asking a vendor's compiler what it makes of a kernel. None of this needs a card."""
