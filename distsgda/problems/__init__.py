"""`Problem`, its functional form for the engines, and the built-in problems."""
