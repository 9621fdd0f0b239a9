"""From files to clean arrays, and the public data sets."""
