"""Where Google's Vertex AI serves a publisher's models."""

import re
from urllib.parse import quote

from agent_otel.core.errors import ConfigurationError

PROVIDER = "gcp.vertex_ai"
MISSING_TOKEN = "pass api_key= a function that gives a Google access token."


def base_url(
    given: str | None, project: str | None, location: str | None, publisher: str
) -> str | None:
    """The URL that ends with the publisher, or None if the arguments do not point at Vertex."""
    root, mark, query = (given or "").partition("?")
    root, end = root.rstrip("/"), f"/publishers/{publisher}{mark}{query}"
    if "/publishers/" in root:
        return given
    if re.search(r"/projects/[^/]+/locations/[^/]+$", root):
        return root + end
    if project is None:
        if location is not None:
            raise ConfigurationError("location= is for Vertex AI, which needs project= too.")
        return None
    location = location or "global"
    if not project or not re.fullmatch(r"[a-z0-9-]+", location):
        raise ConfigurationError(
            "Vertex AI needs a project's id and a location such as global or us-east5, "
            f"and has {project!r} and {location!r}."
        )
    root = root or f"https://{_host(location)}"
    root += "" if re.search(r"/v\d\w*$", root) else "/v1"
    project = quote(project, safe=":")
    return f"{root}/projects/{project}/locations/{location}{end}"


def _host(location: str) -> str:
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com".removeprefix("global-")
