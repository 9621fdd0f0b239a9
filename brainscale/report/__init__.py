"""What a finished run says: its scores, comparisons, pictures and the HTML page."""
