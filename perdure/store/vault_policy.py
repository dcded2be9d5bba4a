"""All that a server or worker may do in Vault. The local stack loads it, and `perdure vault-policy` prints it."""

HISTORY_KEY = "perdure-history"

_RULES = (
    ("Store and read credentials. They cannot be listed.", "secret/data/perdure/*", '"create", "read", "update"'),
    ("Remove a credential with all its versions.", "secret/metadata/perdure/*", '"delete"'),
    ("Encrypted history: make a data key.", f"transit/datakey/plaintext/{HISTORY_KEY}", '"update"'),
    ("Encrypted history: unwrap a data key.", f"transit/decrypt/{HISTORY_KEY}", '"update"'),
    ("Encrypted history: notice a rotation. This shows no key material.", f"transit/keys/{HISTORY_KEY}", '"read"'),
    ("Learn when its own token ends.", "auth/token/lookup-self", '"read"'),
    ("Renew its own token.", "auth/token/renew-self", '"update"'),
    ("Give back, when it stops, a token that it signed in for.", "auth/token/revoke-self", '"update"'),
)

POLICY = "\n".join(f'# {why}\npath "{path}" {{\n  capabilities = [{allowed}]\n}}\n' for why, path, allowed in _RULES)
