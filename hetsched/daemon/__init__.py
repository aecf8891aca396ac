"""The scheduler behind one request, grant and release interface: in process, or over a socket."""
