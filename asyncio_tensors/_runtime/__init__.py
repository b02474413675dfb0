"""Threads, loops and host memory. Nothing here knows what a tensor is."""
