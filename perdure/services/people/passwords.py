"""Passwords: hashed with argon2id, and guessed at only slowly, however many processes take the guesses."""

import asyncio
import math
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import argon2
from sqlmodel import select

from perdure.errors import Invalid, TooMany, Unauthorized
from perdure.services import access, audit
from perdure.store import throttles
from perdure.store.database import Database
from perdure.store.tables import Member, User, Workspace
from perdure.store.throttles import Limit

MIN_LENGTH, MAX_LENGTH = 12, 1000

_HASHER = argon2.PasswordHasher()
_THREADS = ThreadPoolExecutor(2)  # Each hash takes 64 MB.


def _plain(password: str) -> bytes:
    return unicodedata.normalize("NFKC", password).encode(errors="replace")


async def hashed(password: str) -> str:
    if not MIN_LENGTH <= len(password) <= MAX_LENGTH:
        raise Invalid(f"A password needs from {MIN_LENGTH} to {MAX_LENGTH:,} characters. A few words will do.")
    return await asyncio.get_running_loop().run_in_executor(_THREADS, _HASHER.hash, _plain(password))


async def verify(database: Database, name: str, password: str, address: str | None) -> User:
    """A guess is counted before it is tried, so that many at once are no better than one after another."""
    who = access.digest(name)
    limits = [
        Limit(f"sign-in/{address}", 50, 300),
        Limit(f"sign-in/{address}/{who}", 5, 300),
        Limit(f"sign-in/{who}", 100, 3600),
    ]
    async with database.transaction() as session:
        for limit in limits:
            if wait := await throttles.take(session, limit):
                raise TooMany(f"Too many wrong passwords. Try again in {math.ceil(wait)} s.", after=wait)
        user = (await session.exec(select(User).where(User.name == name))).first()
    stored = user.password if user else None
    right = await asyncio.get_running_loop().run_in_executor(_THREADS, _matches, stored, password)
    async with database.transaction() as session:
        if user and right:
            for limit in limits:
                await throttles.give_back(session, limit)
            return user
        theirs = select(Member.workspace_id).where(user is not None and Member.user_id == user.id, Member.signs_in)
        first = select(Workspace.id).where(Workspace.name == access.FIRST_WORKSPACE)
        for workspace in (await session.exec(theirs)).all() or (await session.exec(first)).all():
            known = user.name if user else ""  # What was typed for an unknown name may have been a password.
            audit.record(
                session, audit.on_behalf(workspace, known, address), "sign-in.failed", known, method="password"
            )
        await throttles.forget_old(session)
    raise Unauthorized("The name or the password is wrong.")


def _matches(stored: str | None, password: str) -> bool:
    """Takes as long for a user who has no password, or does not exist."""
    try:
        return _HASHER.verify(stored or _decoy(), _plain(password))
    except argon2.exceptions.VerificationError:
        return False


@cache
def _decoy() -> str:
    return _HASHER.hash(access.new_token())
