"""Finding, reading, aligning and cleaning recordings."""
