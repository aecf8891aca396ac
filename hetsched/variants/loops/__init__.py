"""From C loop nests to kernels: reading them, proving them parallel, and their forms."""
