"""The daemon: one scheduler for all of a machine's processes, behind a socket."""
