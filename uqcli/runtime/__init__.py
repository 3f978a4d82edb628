"""Process-level services: threads, devices, memory and progress."""
