"""All that exists only so that the stores, runs and models of earlier releases open."""
