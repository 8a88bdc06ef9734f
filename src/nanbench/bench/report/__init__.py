"""Tables from records. Reads nothing else, and never imports torch."""
