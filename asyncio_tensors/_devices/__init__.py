"""Device memory and ordered copies. Nothing here knows a format or a source."""
