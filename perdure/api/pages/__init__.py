"""The pages that a browser meets outside the API: signing in, the account, and the way back from an OAuth consent."""

from fastapi import APIRouter

from perdure.api.pages import account, connecting, signing_in

router = APIRouter()
for _subject in (signing_in, account, connecting):
    router.include_router(_subject.router)
