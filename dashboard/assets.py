"""The static files that the server sends to browsers."""

from importlib.resources import files
from importlib.resources.abc import Traversable

STATIC = files("gpuvigil.dashboard") / "static"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def served_files() -> dict[str, tuple[Traversable, str]]:
    """By name, each with its content type: the dashboard's own, and those of Swagger UI."""
    swagger_ui = files("fastapi_swagger.resources")
    return {
        file.name: (file, f"{media_type}; charset=utf-8")
        for file in (*STATIC.iterdir(), swagger_ui / "swagger-ui-bundle.js", swagger_ui / "swagger-ui.css")
        if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
    }
