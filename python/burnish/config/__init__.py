"""Every option, declared once for Python, flags, config files and the docs. Torch is not loaded."""
