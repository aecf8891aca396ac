"""The public `Runtime`: programs, arrays, dependencies, and a worker thread per device."""
