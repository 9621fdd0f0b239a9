"""A job's plan and its run folder, and the one loop that trains every stage."""
