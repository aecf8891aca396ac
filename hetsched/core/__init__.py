"""The scheduler and the values it works on. No clock, thread, driver or database."""
