"""Every option, declared once for Python, flags and config files. Nothing here loads torch."""
