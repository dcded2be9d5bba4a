"""Each way to sign in, against the real Vault, with the printed policy and no other."""

import asyncio
import base64
import json
import secrets
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from uuid import uuid4

import hvac
import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hvac.exceptions import Forbidden

from perdure.errors import Invalid, Unavailable
from perdure.local import environment
from perdure.local.home import Home
from perdure.settings import VaultAccess, encrypts_history
from perdure.store.history_keys import HistoryKeys
from perdure.store.vault import Vault
from perdure.store.vault_session import VaultSession
from tests.support.stack import Stack, eventually, perdure
from tests.support.standin import Reply

ONLY_OURS = {"token_policies": ["perdure"], "token_no_default_policy": True}


def variables(**values):
    return {f"PERDURE_VAULT_{name.upper()}": str(value) for name, value in values.items()}


@asynccontextmanager
async def opened(env, *, kept=False):
    session = VaultSession(VaultAccess.from_env(env))
    keeper = asyncio.create_task(session.keep() if kept else asyncio.sleep(0))
    try:
        yield Vault(session)
    finally:
        keeper.cancel()
        await session.close()


async def until(check):
    return await asyncio.to_thread(eventually, check)


class Method:
    """An auth method at a mount of its own."""

    def __init__(self, root, kind):
        self.root, self.mount = root, f"{kind}-{secrets.token_hex(4)}"
        root.sys.enable_auth_method(kind, path=self.mount)

    def write(self, path, **data):
        return self.root.write_data(f"auth/{self.mount}/{path}", data=data)

    def tokens(self):
        """The live tokens that it has issued, by their accessors."""
        found = {}
        for accessor in self.root.auth.token.list_accessors()["data"]["keys"]:
            try:
                token = self.root.auth.token.lookup_accessor(accessor)["data"]
            except (Forbidden, hvac.exceptions.InvalidRequest):
                continue
            if token["path"] == f"auth/{self.mount}/login":
                found[accessor] = token
        return found

    def revoke(self):
        self.root.sys.revoke_prefix(f"auth/{self.mount}/login")


@pytest.fixture
def approle(root):
    method = Method(root, "approle")

    def role(**options):
        method.write("role/perdure", **ONLY_OURS, **options)
        return variables(
            url=root.url,
            auth_mount=method.mount,
            role_id=root.read(f"auth/{method.mount}/role/perdure/role-id")["data"]["role_id"],
            secret_id=method.write("role/perdure/secret-id")["data"]["secret_id"],
        )

    method.role = role
    yield method
    root.sys.disable_auth_method(method.mount)


@pytest.fixture
def kubernetes(root, standin, tmp_path):
    """Its cluster vouches only for the service account token that it issued last."""
    method, file, account = Method(root, "kubernetes"), tmp_path / "token", str(uuid4())

    def issue():
        claims = {"namespace": "apps", "serviceaccount": {"name": "perdure", "uid": account}}
        now = int(time.time())
        parts = [{"alg": "RS256"}, {"kubernetes.io": claims, "aud": ["vault"], "iat": now, "exp": now + 600}]
        raw = [*(json.dumps(part).encode() for part in parts), secrets.token_bytes(256)]
        method.jwt = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in raw)
        file.write_text(method.jwt + "\n")

    def review(call):
        user = {"username": "system:serviceaccount:apps:perdure", "uid": account}
        known = call.json["spec"]["token"] == method.jwt
        return Reply(201, {"status": {"authenticated": known, "user": user, "audiences": ["vault"]}})

    issue()
    standin.on("/apis/authentication.k8s.io/v1/tokenreviews", review)
    authority = certificate()[0].decode()
    method.write("config", kubernetes_host=standin.url, kubernetes_ca_cert=authority, disable_local_ca_jwt=True)
    bound = {"bound_service_account_names": "perdure", "bound_service_account_namespaces": "apps", "audience": "vault"}
    method.write("role/perdure", **bound, **ONLY_OURS)
    method.issue, method.file = issue, file
    method.env = variables(url=root.url, auth_mount=method.mount, kubernetes_role="perdure", kubernetes_token_file=file)
    yield method
    root.sys.disable_auth_method(method.mount)


def certificate():
    """A self-signed one for 127.0.0.1, and its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(hours=1), now + timedelta(hours=1))
    draft = draft.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return draft.sign(key, hashes.SHA256()).public_bytes(pem), private


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({}, "Set one way to sign in"),
        ({"role_id": "hush"}, "Set both PERDURE_VAULT_ROLE_ID and PERDURE_VAULT_SECRET_ID"),
        ({"token": "hush", "secret_id": "hush"}, "Set both"),
        ({"token": "hush", "kubernetes_role": "r"}, "Set only one"),
        ({"token": "hush", "auth_mount": "m"}, "PERDURE_VAULT_AUTH_MOUNT has no meaning with PERDURE_VAULT_TOKEN"),
        ({"token": "hush\nhush"}, "Copy it again"),
        ({"token": "hush", "url": "127.0.0.1:1"}, "must look like"),
        ({"token": "hush", "ca_file": "missing.pem"}, "missing.pem, which is not a file"),
        ({"token": "hush", "ca_file": __file__, "url": "http://127.0.0.1:1"}, "must begin with https"),
    ],
)
def test_a_mistake_in_the_settings_is_named_and_no_secret_is(given, complaint):
    with pytest.raises(Invalid, match=complaint) as caught:
        VaultAccess.from_env(variables(**{"url": "https://127.0.0.1:1"} | given))

    assert "hush" not in caught.value.message


def test_a_misspelt_switch_does_not_leave_encryption_off():
    with pytest.raises(Invalid, match="must be 1 or 0"):
        encrypts_history({"PERDURE_ENCRYPT_HISTORY": "ture"})


async def test_the_printed_policy_allows_all_that_a_server_does_and_nothing_else(root):
    root.sys.create_or_update_acl_policy("printed", perdure("vault-policy").stdout)
    token = root.auth.token.create(policies=["printed"], no_default_policy=True, ttl="1m")["auth"]["client_token"]
    ids = uuid4(), uuid4()

    async with opened(variables(url=root.url, token=token)) as vault:
        assert [await vault.write(*ids, {"n": n}, over) for n, over in enumerate([None, 1, 1])] == [1, 2, None]
        assert (await vault.read(*ids)).fields == {"n": 1}
        await vault.delete(*ids)
        assert await vault.read(*ids) is None
        assert await HistoryKeys(vault.session).check() >= 1

    client = hvac.Client(root.url, token)
    assert client.auth.token.renew_self()["auth"]["policies"] == ["printed"]
    for method, path in [
        ("GET", "secret/data/other/a"),
        ("POST", "secret/data/perdure-other"),
        ("LIST", "secret/metadata/perdure/"),
        ("POST", "secret/destroy/perdure/a"),
        ("POST", "transit/keys/other"),
        ("POST", "transit/decrypt/other"),
        ("POST", "transit/keys/perdure-history/rotate"),
        ("POST", "transit/keys/perdure-history/config"),
        ("GET", "transit/export/encryption-key/perdure-history"),
        ("DELETE", "transit/keys/perdure-history"),
        ("POST", "auth/token/create"),
        ("GET", "sys/mounts"),
    ]:
        with pytest.raises(Forbidden):
            client.adapter.request(method, f"/v1/{path}")
    root.sys.delete_acl_policy("printed")


async def test_idle_tokens_are_renewed_and_one_at_its_maximum_is_replaced(root, approle):
    handed = root.auth.token.create(policies=["perdure"], no_default_policy=True, ttl="3s")["auth"]
    async with (
        opened(variables(url=root.url, token=handed["client_token"]), kept=True) as by_token,
        opened(approle.role(token_ttl="3s", token_max_ttl="5s"), kept=True) as by_role,
    ):
        [first] = await until(approle.tokens)
        await until(lambda: approle.tokens().get(first, {}).get("last_renewal_time"))
        await until(lambda: (live := approle.tokens()) and first not in live)
        await by_role.check()
        await by_token.check()  # The first token's five seconds are over, and so are this one's first three.

        root.auth.token.revoke_accessor(handed["accessor"])
        with pytest.raises(Unavailable, match="refuses PERDURE_VAULT_TOKEN"):
            await by_token.check()


async def test_callers_who_find_the_token_revoked_share_one_sign_in(approle):
    async with opened(approle.role()) as vault:
        for _ in range(2):
            await asyncio.gather(*(vault.check() for _ in range(20)))
            assert len(approle.tokens()) == 1
            approle.revoke()
        await vault.check()

    assert approle.tokens() == {}


async def test_a_missing_right_is_not_taken_for_a_dead_token(approle):
    env = approle.role()
    approle.write("role/perdure", token_policies=["default"], token_no_default_policy=False)
    async with opened(env) as vault:
        for _ in range(3):
            with pytest.raises(Unavailable, match="perdure vault-policy"):
                await vault.check()
        assert len(approle.tokens()) == 1


async def test_a_stale_secret_id_does_not_get_the_role_locked_for_other_processes(approle):
    env = approle.role()
    async with opened(env | variables(secret_id="stale")) as vault:
        for _ in range(20):
            with pytest.raises(Unavailable, match="refuses the AppRole sign-in"):
                await vault.check()

    async with opened(env) as vault:
        await vault.check()


async def test_kubernetes_signs_in_with_the_token_that_the_file_holds_now(kubernetes):
    async with opened(kubernetes.env) as vault:
        await vault.check()
        stale = kubernetes.jwt
        kubernetes.issue()
        kubernetes.revoke()
        await vault.check()

        kubernetes.revoke()
        kubernetes.file.unlink()
        with pytest.raises(Unavailable, match="Check PERDURE_VAULT_KUBERNETES_TOKEN_FILE"):
            await vault.check()
        kubernetes.file.write_text(stale)
        with pytest.raises(Unavailable, match="refuses the Kubernetes sign-in"):
            await vault.check()


async def test_a_private_certificate_is_trusted_only_through_the_ca_file(stack, tmp_path):
    for name, content in zip(("cert.pem", "key.pem"), certificate(), strict=True):
        (tmp_path / name).write_bytes(content)
    listener = {"address": "127.0.0.1:0", "tls_cert_file": "cert.pem", "tls_key_file": "key.pem"}
    config = {"storage": {"inmem": {}}, "listener": {"tcp": listener}, "disable_mlock": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [Home(stack.installation.home).programs() / "bin/vault", "server", "-config=config.json"]
    process = psutil.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        [listening] = await until(lambda: [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN])
        env = variables(url=f"https://127.0.0.1:{listening.laddr.port}", token="any")
        for extra, answer in [({}, "not trusted"), (variables(ca_file=tmp_path / "cert.pem"), "is sealed")]:
            async with opened(env | extra) as vault:
                with pytest.raises(Unavailable, match=answer):
                    await vault.check()
    finally:
        process.kill()
        process.wait()


def test_up_and_doctor_take_a_role_for_an_outside_vault(stack, approle, kubernetes, tmp_path, monkeypatch):
    theirs, borrower = stack.installation.server_env(), Stack(tmp_path / "borrower")
    shared = {name: theirs[name] for name in ("PERDURE_TEMPORAL_ADDRESS", "PERDURE_DATABASE_URL")}
    borrower.env |= shared | approle.role()
    # With a key of its own, its server would make that the owner's key in the shared database.
    shutil.copytree(stack.installation.home / "keys", borrower.installation.home / "keys")
    ways = (borrower.env, stack.env | shared | kubernetes.env)
    with ThreadPoolExecutor() as pool:
        doctors = pool.map(lambda env: perdure("doctor", env=env), ways)
        try:
            borrower.up()
            by_role, by_account = doctors
            eventually(approle.tokens)  # The doctor has given its token back, so this is the server's.
        finally:
            borrower.installation.down()

    assert f"takes the AppRole sign-in at auth/{approle.mount}" in by_role.stdout
    assert f"takes the Kubernetes sign-in at auth/{kubernetes.mount}" in by_account.stdout
    assert approle.tokens() == kubernetes.tokens() == {}

    monkeypatch.chdir(tmp_path)
    for name, value in (kubernetes.env | variables(kubernetes_token_file="token")).items():
        monkeypatch.setenv(name, value)
    requested = environment.requested_settings(Home(tmp_path / "another"))
    assert Path(requested["PERDURE_VAULT_KUBERNETES_TOKEN_FILE"]) == kubernetes.file
