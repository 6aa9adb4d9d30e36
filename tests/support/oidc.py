"""A provider of OIDC tokens on loopback, whose signatures the test broker checks."""

import base64
import json
import subprocess
import time
from urllib.parse import parse_qs

from tests.support.local_server import Handler, LocalServer

CLIENT, SECRET, AUDIENCE = "admin", "client-s3cret", "kafka"


def _encoded(data):
    return (
        base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=").decode()
    )


def _openssl(*arguments, data=b""):
    return subprocess.run(["openssl", *map(str, arguments)], input=data, capture_output=True, check=True).stdout


def issue_keys(folder):
    _openssl("genrsa", "-out", folder / "oidc.key", 2048)
    modulus = bytes.fromhex(
        _openssl("rsa", "-in", folder / "oidc.key", "-noout", "-modulus").decode().partition("=")[2]
    )
    key = {"kty": "RSA", "kid": "test", "alg": "RS256", "n": _encoded(modulus), "e": "AQAB"}
    (folder / "jwks.json").write_text(json.dumps({"keys": [key]}))


def signed_token(folder, life_s, audience=AUDIENCE):
    """With its expiry in milliseconds, as Amazon's signer gives it."""
    now = int(time.time())
    claims = {"sub": CLIENT, "aud": audience, "iss": "test", "iat": now, "exp": now + life_s}
    text = f"{_encoded({'alg': 'RS256', 'kid': 'test'})}.{_encoded(claims)}"
    signature = _openssl("dgst", "-sha256", "-sign", f"{folder}/oidc.key", data=text.encode())
    return f"{text}.{_encoded(signature)}", 1000 * claims["exp"]


class Provider(LocalServer):
    def __init__(self, folder, life_s):
        super().__init__(_Handler, "/token")
        self.folder, self.life_s, self.is_up, self.refused = folder, life_s, True, 0


class _Handler(Handler):
    def do_POST(self):
        provider, form = self.server, parse_qs(self.read_body().decode())
        login = f"Basic {base64.b64encode(f'{CLIENT}:{SECRET}'.encode()).decode()}"
        is_known = (self.headers["Authorization"], form["grant_type"]) == (login, ["client_credentials"])
        status = 503 if not provider.is_up else 200 if is_known else 401
        provider.refused += status != 200
        self.answer(status)
        if status == 200:
            token, _ = signed_token(provider.folder, provider.life_s, *form.get("scope", ()))
            self.wfile.write(json.dumps({"access_token": token, "expires_in": provider.life_s}).encode())
