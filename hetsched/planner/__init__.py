"""All that is proved about the kernels of a program on the platform, in that user's own process."""
