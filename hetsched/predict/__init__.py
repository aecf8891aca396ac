"""Run times from history, behind one `Predictor`."""
