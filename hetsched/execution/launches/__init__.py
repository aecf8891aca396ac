"""One kernel launch: its sizes, its arguments, its builds and its outcome."""
