"""One module for each command. Each loads the heavy libraries that it needs only when it runs."""
