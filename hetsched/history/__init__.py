"""The only code that talks to SQLite."""
