"""The loop and everything that it drives."""
