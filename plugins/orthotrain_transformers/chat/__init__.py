"""Chat data: its rows, the templates that write them out, and the turns that count."""
