"""The user's own modules: finding those that are loaded, and sending them."""
