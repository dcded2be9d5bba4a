"""An authorization server on loopback, after RFC 6749 and RFC 7636, and OpenID Connect Core and Discovery 1.0.

Like the strictest real ones, it rotates refresh tokens, and revokes the whole grant if one is used twice.
"""

import base64
import hashlib
import secrets
import threading
import time
from urllib.parse import parse_qsl, urlencode

from joserfc import jwk, jwt

from tests.support.standin import Reply, StandIn

CLIENT, CLIENT_SECRET = "the-client", "the-client-secret"


def refusal(error, status=400):
    return Reply(status, {"error": error})


class Authority(StandIn):
    def __init__(self):
        super().__init__()
        self.key = self.signing_key = jwk.ECKey.generate_key("P-256", {"kid": "1"})
        self.claims = {}
        """Of the person at the browser. They are laid over the right ones."""
        self.life, self.slow = 3600, 0
        self.access_tokens, self.refresh_token, self.issued, self.grants = set(), None, [], []
        self._codes, self._mutex = {}, threading.Lock()
        metadata = {
            "issuer": self.url,
            "authorization_endpoint": self.on("/authorize", self._authorize),
            "token_endpoint": self.on("/token", self.token),
            "jwks_uri": self.on("/keys", {"keys": [self.key.as_dict(private=False)]}),
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
        }
        self.on("/.well-known/openid-configuration", metadata)
        self.on("/resource", self._resource)

    def revoke(self):
        self.access_tokens, self.refresh_token = set(), None

    def _authorize(self, call):
        asked = {name: value for name, [value] in call.query.items()}
        if [asked.get(n) for n in ("response_type", "client_id", "code_challenge_method")] != ["code", CLIENT, "S256"]:
            return refusal("invalid_request")
        self._codes[code := secrets.token_urlsafe()] = asked
        back = urlencode({"code": code, "state": asked["state"]})
        return Reply(302, headers={"Location": f"{asked['redirect_uri']}?{back}"})

    def token(self, call):
        form = dict(parse_qsl(call.body.decode()))
        if (
            call.headers.get("authorization")
            != "Basic " + base64.b64encode(f"{CLIENT}:{CLIENT_SECRET}".encode()).decode()
        ):
            return refusal("invalid_client", 401)
        time.sleep(self.slow)
        with self._mutex:
            self.grants.append(form["grant_type"])
            if form["grant_type"] == "refresh_token":
                if form["refresh_token"] == self.refresh_token:
                    return self._tokens()
                self.revoke()
                return refusal("invalid_grant")
            asked, verifier = self._codes.pop(form["code"], {}), form.get("code_verifier", "")
            proof = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest()).decode().rstrip("=")
            if len(verifier) < 43 or (asked.get("code_challenge"), asked.get("redirect_uri")) != (
                proof,
                form["redirect_uri"],
            ):
                return refusal("invalid_grant")
            return self._tokens() | ({"id_token": self._identity(asked)} if "openid" in asked.get("scope", "") else {})

    def _tokens(self):
        access, self.refresh_token = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.access_tokens = {access}
        self.issued += [access, self.refresh_token]
        return {
            "access_token": access,
            "token_type": "Bearer",
            "expires_in": self.life,
            "refresh_token": self.refresh_token,
        }

    def _identity(self, asked):
        now = int(time.time())
        claims = {"iss": self.url, "aud": CLIENT, "iat": now, "exp": now + 300, "nonce": asked["nonce"]}
        return jwt.encode({"alg": "ES256", "kid": "1"}, claims | self.claims, self.signing_key)

    def _resource(self, call):
        token = call.headers.get("authorization", "").removeprefix("Bearer ")
        return {"you": token} if token in self.access_tokens else refusal("invalid_token", 401)
