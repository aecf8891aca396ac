"""The grant interface: the scheduler in this process, or the daemon's over its socket."""
