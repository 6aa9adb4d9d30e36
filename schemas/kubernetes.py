"""How to reach Kubernetes's API server. The defaults hold inside a pod."""

from pathlib import Path

from pydantic import BaseModel

_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class ApiServerSettings(BaseModel, frozen=True, extra="forbid"):
    url: str = "https://kubernetes.default.svc"
    token_file: Path = _SERVICE_ACCOUNT / "token"
    ca_file: Path = _SERVICE_ACCOUNT / "ca.crt"
