import gzip
from ipaddress import ip_address

import pytest

from perdure import BlockError, Credential
from perdure.blocks.addresses import is_public, may_reach
from perdure.blocks.network import Network
from tests.support.standin import Reply, StandIn

AWKWARD = 'a&b=c #?%41 + "é" {{ x }} \\ 😀'
SHOP = Credential("shop", "http", "s3cret/key+1", hosts=("127.0.0.1",))


async def failure(attempt):
    with pytest.raises(BlockError) as raised:
        await attempt
    return raised.value


@pytest.fixture
def elsewhere():
    """A second server, on a loopback address that is not allowed."""
    server = StandIn("127.0.0.2")
    yield server
    server.close()


async def test_text_stays_text_in_query_header_and_body(run, standin):
    url = standin.on("/x", {"ok": True}) + "?kept=a%2Fb"
    query = {"q": AWKWARD, "n": [1, True], "left out": None}
    result = await run(
        "http.request", method="post", url=url, query=query, headers={"X-Note": AWKWARD}, body={"t": AWKWARD + "\n"}
    )

    [call] = standin.calls()
    assert call.query == {"kept": ["a/b"], "q": [AWKWARD], "n": ["1", "true"]}
    assert (call.headers["x-note"].encode("latin-1").decode(), call.json) == (AWKWARD, {"t": AWKWARD + "\n"})
    assert (result["status"], result["body"], result["headers"]["content-type"]) == (
        200,
        {"ok": True},
        "application/json",
    )


@pytest.mark.parametrize(
    ("body", "headers", "sent"),
    [
        ('{"a": 1}', {}, (b'{"a": 1}', "text/plain; charset=utf-8")),
        (0, {}, (b"0", "application/json")),
        (
            {"a": "b c"},
            {"content-type": "application/x-www-form-urlencoded"},
            (b"a=b%20c", "application/x-www-form-urlencoded"),
        ),
    ],
)
async def test_bodies(run, standin, body, headers, sent):
    await run("http.request", method="PUT", url=standin.on("/x", 1), body=body, headers=headers)

    assert (standin.calls()[0].body, standin.calls()[0].headers["content-type"]) == sent


async def test_a_line_break_cannot_add_a_header(run, standin):
    error = await failure(run("http.request", url=standin.url, headers={"X-Note": "a\r\nX-Admin: 1"}))

    assert (error.code, "X-Note" in error.message, standin.calls()) == ("invalid-input", True, [])


@pytest.mark.parametrize("content", [b"{broken", b"NaN", b'"\\ud83d"', b"[" * 150 + b"]" * 150], ids=range(4))
async def test_a_reply_that_is_not_the_json_it_claims_to_be_comes_as_text(run, standin, content):
    url = standin.on("/x", Reply(200, content, {"Content-Type": "application/json"}))

    assert (await run("http.request", url=url))["body"] == content.decode()


async def test_a_reply_that_unpacks_past_the_limit_is_refused(run, standin):
    url = standin.on("/x", Reply(200, gzip.compress(bytes(70_000_000), 1), {"Content-Encoding": "gzip"}))

    assert (await failure(run("http.request", url=url))).code == "too-large"


async def test_a_credential_goes_only_to_its_hosts_and_follows_no_redirect(run, standin, elsewhere):
    run.network = Network(["127.0.0.0/30"])
    assert (await failure(run("http.request", url=elsewhere.url, credential=SHOP))).code == "credential-host"
    standin.on("/here", Reply(307, headers={"Location": elsewhere.on("/there", 1)}))
    await run(
        "http.request",
        url=standin.on("/a", Reply(302, headers={"Location": "/here"})),
        credential=SHOP,
        headers={"X-Key": "k"},
    )

    seen = [
        (call.headers.get("authorization"), call.headers.get("x-key")) for call in standin.calls() + elsewhere.calls()
    ]
    assert seen == [(f"Bearer {SHOP.api_key}", "k"), (None, "k"), (None, None)]


async def test_an_echoed_secret_is_removed_from_results_and_errors(run, standin):
    echo = {"plain": SHOP.api_key, SHOP.api_key: ["s3cret%2Fkey%2B1"]}
    result = await run("http.request", url=standin.on("/ok", echo), credential=SHOP)
    error = await failure(
        run("http.request", url=standin.on("/no", Reply(401, b"x" * 1940 + SHOP.api_key.encode() * 9)), credential=SHOP)
    )

    assert result["body"] == {"plain": "[secret]", "[secret]": ["[secret]"]}
    assert ("[secret]" in error.message, "s3c" in error.message) == (True, False)


async def test_cookies_do_not_pass_between_steps(run, standin):
    url = standin.on("/x", Reply(200, 1, {"Set-Cookie": "session=1"}))
    for _ in range(2):
        await run("http.request", url=url)

    assert "cookie" not in standin.calls()[1].headers


# The classifier is given addresses as text. Nothing is sent to them.
NOT_PUBLIC = """127.0.0.1 127.8.8.8 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.64.0.1 192.0.0.192 198.18.0.1
224.0.0.1 255.255.255.255 168.63.129.16 :: ::1 fe80::1 fc00::1 fec0::1 ff02::1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1
64:ff9b::a00:1 2002:7f00:1:: 2001::1"""


@pytest.mark.parametrize("address", NOT_PUBLIC.split())
def test_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["8.8.8.8", "172.32.0.1", "2606:4700::1111", "::ffff:8.8.8.8", "64:ff9b::808:808"])
def test_public(address):
    assert is_public(ip_address(address))


@pytest.mark.parametrize(
    ("rule", "host", "address", "allowed"),
    [
        ("db.corp", "DB.corp.", "10.0.0.1", True),
        ("db.corp", "evil-db.corp", "10.0.0.1", False),
        ("*.corp", "a.b.corp", "10.0.0.1", True),
        ("*.corp", "notcorp", "10.0.0.1", False),
        ("10.0.0.0/24", "any", "10.0.0.9", True),
        ("10.0.0.0/24", "any", "10.0.1.9", False),
        ("10.0.0.1:80", "any", "10.0.0.1", True),
        ("10.0.0.1:81", "any", "10.0.0.1", False),
        ("[::1]:80", "any", "::1", True),
        ("::1", "any", "::1", True),
    ],
)
def test_allowed_hosts(rule, host, address, allowed):
    assert may_reach([rule], host, address, 80) is allowed


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "127.1", "[::ffff:127.0.0.1]"])
async def test_loopback_is_refused_however_it_is_spelled(run, standin, host):
    run.network = Network()
    error = await failure(run("http.request", url=f"http://{host}:{standin.port}/"))

    assert (error.code, "PERDURE_ALLOW_HOSTS" in error.message, standin.calls()) == ("address-refused", True, [])


async def test_a_redirect_cannot_lead_to_a_private_address(run, standin, elsewhere):
    url = standin.on("/hop", Reply(302, headers={"Location": elsewhere.on("/inside", 1)}))

    assert ((await failure(run("http.request", url=url))).code, elsewhere.calls()) == ("address-refused", [])


async def test_a_name_is_checked_each_time_it_resolves_and_the_checked_address_is_the_one_used(run, standin, elsewhere):
    answers = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]

    async def resolver(host, port):
        return answers.pop(0)

    run.network = Network(["127.0.0.1"], resolver)
    standin.on("/a", Reply(302, headers={"Location": f"http://shifty.test:{elsewhere.port}/b"}))
    error = await failure(run("http.request", url=f"http://shifty.test:{standin.port}/a"))

    assert (error.code, answers, elsewhere.calls()) == ("address-refused", [], [])
    assert [call.headers["host"] for call in standin.calls()] == [f"shifty.test:{standin.port}"]


async def test_bytes_that_are_no_text_arrive_whole(run, standin):
    result = await run("http.request", url=standin.on("/a.pdf", Reply(200, b"%PDF\xff\x80")))

    assert result["body"] == {"name": "a.pdf", "base64": "JVBERv+A"}
