import pytest
from joserfc import jwk

from tests.support.authority import CLIENT, CLIENT_SECRET, Authority
from tests.support.browser import PASSWORD, Browser
from tests.support.stack import unique


@pytest.fixture(scope="module")
def setting(shared_stack):
    shared_stack.up()
    issuer = Authority()
    with shared_stack.second_api(
        oidc_issuer=issuer.url, oidc_client_id=CLIENT, oidc_client_secret=CLIENT_SECRET
    ) as url:
        yield issuer, url
    issuer.close()


@pytest.fixture
def issuer(setting):
    issuer = setting[0]
    issuer.signing_key = issuer.key
    issuer.claims = {"sub": unique("subject"), "email": f"{unique('bo')}@example.com", "email_verified": True}
    return issuer


@pytest.fixture
def visit(setting):
    def visit(path="/auth/oidc"):
        browser = Browser(setting[1])
        return browser.get(path).status_code, browser.me()

    return visit


def invite(ada, name):
    return ada.post("/invitations", {"name": name, "role": "editor"})["url"]


def test_an_invited_address_joins_and_is_then_known_by_its_subject(ada, issuer, visit):
    assert visit() == (403, None)
    invite(ada, name := issuer.claims["email"])
    assert visit() == (200, (name, ada.workspace_name, "editor"))

    issuer.claims["email"] = "renamed@example.com"
    assert visit()[1][0] == name
    issuer.claims |= {"sub": unique("another"), "email": name}
    assert visit() == (403, None)
    assert {entry["details"]["method"] for entry in ada.items("/audit", action="sign-in")} == {"oidc"}


def test_an_unverified_address_needs_the_link(ada, issuer, visit):
    token = invite(ada, name := issuer.claims["email"]).rpartition("/")[2]
    issuer.claims["email_verified"] = False

    assert visit() == (403, None)
    assert visit(f"/auth/oidc?invitation={token}")[1][0] == name


def test_a_link_does_not_hand_over_a_name_that_has_a_password(stack, ada, issuer, visit):
    Browser(ada.url).submit(invite(ada, name := unique("bo")), password=PASSWORD)

    assert visit(f"/auth/oidc?invitation={invite(stack.user(), name).rpartition('/')[2]}") == (403, None)


@pytest.mark.parametrize(
    "wrong",
    [{"iss": "http://127.0.0.1:1"}, {"aud": "another"}, {"exp": 1}, {"nonce": "replayed"}, {"sub": ""}, "key"],
    ids=str,
)
def test_a_token_that_is_wrong_in_any_way_is_refused(ada, issuer, visit, wrong):
    invite(ada, issuer.claims["email"])
    if wrong == "key":
        issuer.signing_key = jwk.ECKey.generate_key("P-256", {"kid": "1"})
    else:
        issuer.claims |= wrong

    assert visit() == (401, None)


def test_only_the_browser_that_began_a_sign_in_can_finish_it(ada, issuer, setting):
    invite(ada, issuer.claims["email"])
    mine, victim = Browser(setting[1]), Browser(setting[1])
    consent, _ = (each.get("/auth/oidc", follow_redirects=False).headers["Location"] for each in (mine, victim))
    callback = mine.get(consent, follow_redirects=False).headers["Location"]

    assert [browser.get(callback).status_code for browser in (Browser(setting[1]), victim, mine)] == [401, 401, 200]
