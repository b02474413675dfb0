"""The public calls: arguments are checked here, on the caller's thread."""
