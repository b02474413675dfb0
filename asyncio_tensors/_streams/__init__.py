"""Where bytes come from and go to. Nothing here knows a format or a device."""
