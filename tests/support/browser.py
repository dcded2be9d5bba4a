"""Browsers: Chromium, and a quick one that only keeps cookies, follows redirects and says where a form came from."""

import shutil
from contextlib import contextmanager

import httpx2

PASSWORD = "correct horse battery"


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "The tests need Chromium on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


class Browser(httpx2.Client):
    def __init__(self, url, address=None):
        """`address` is what a proxy on this machine would say of the visitor."""
        headers = {"X-Forwarded-For": address} if address else {}
        super().__init__(
            base_url=url, headers=headers, follow_redirects=True, trust_env=False, verify=False, timeout=60
        )
        self.origin = url

    def submit(self, path, **form):
        return self.post(path, data=form, headers={"Origin": self.origin})

    def sign_in(self, name, password=PASSWORD):
        return self.submit("/auth/sign-in", name=name, password=password)

    def me(self):
        found = self.get("/api/v1/me")
        return (found.json()["name"], found.json()["workspace"], found.json()["role"]) if found.is_success else None
