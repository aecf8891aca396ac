"""The durable queue: commands add jobs, a runner gets them devices, and a keeper runs each."""
