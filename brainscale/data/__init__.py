"""From clean recordings to windows and graphs in a store, and from stores to a stream of samples."""
