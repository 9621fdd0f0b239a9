"""Plain torch models that know nothing of parallelism or storage."""
