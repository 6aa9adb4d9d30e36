"""The web server of `serve`: its API, its metrics and its pages."""
