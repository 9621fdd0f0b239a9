"""The store: its plan, writer, reader and stream."""
