"""Real applications: checked, timed, queued and characterised."""
