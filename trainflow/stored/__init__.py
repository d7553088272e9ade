"""A whole run in its store: keeping its records there, reading them anywhere, and making a folder of them again."""
