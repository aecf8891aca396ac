"""One launch in pieces, on several devices."""
