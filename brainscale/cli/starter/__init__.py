"""`brainscale init`: a first spec and job, guessed from a data folder."""
