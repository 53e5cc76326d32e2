"""A file for each stored format. A released one is never edited."""
