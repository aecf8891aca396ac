"""Arrays, their copies on devices, and the snapshots of NumPy inputs."""
