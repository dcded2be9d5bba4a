"""Every error leaves as `{code, message, problems?}`."""

import math
from dataclasses import asdict
from http import HTTPStatus

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.requests import HTTPConnection
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from perdure.errors import Invalid, PerdureError, Problem, TooMany
from perdure.graph.explain import findings
from perdure.graph.paths import show
from perdure.graph.values import MAX_DEPTH


class Error(BaseModel):
    code: str
    message: str
    problems: list[Problem] | None = None


def response(error: PerdureError) -> JSONResponse:
    body: dict[str, object] = {"code": error.code, "message": error.message}
    if error.problems:
        body["problems"] = [asdict(problem) for problem in error.problems]
    return JSONResponse(body, error.status, headers_for(error))


def headers_for(error: PerdureError) -> dict[str, str]:
    if isinstance(error, TooMany):
        return {"Retry-After": str(math.ceil(error.after))}
    return {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}


def install(app: FastAPI) -> None:
    @app.exception_handler(PerdureError)
    async def ours(_: HTTPConnection, error: PerdureError) -> JSONResponse:
        return response(error)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: HTTPConnection, error: RequestValidationError) -> JSONResponse:
        problems = []
        for detail in error.errors():
            place, *path = detail["loc"]
            if detail["type"] == "json_invalid":
                message = f"The body is not valid JSON: {detail['ctx']['error']}."
                problems.append(Problem("syntax", "", message, "Correct it."))
                continue
            data = error.body if place == "body" else {path[0]: detail["input"]}
            detail["loc"] = tuple(path)
            for found in findings([detail], data):
                problems.append(Problem(found.code, show(found.path), found.message, found.hint))
        return response(Invalid(" ".join(f"{p.path}: {p.message}".lstrip(": ") for p in problems), problems=problems))

    @app.exception_handler(HTTPException)
    async def plain(_: HTTPConnection, error: HTTPException) -> JSONResponse:
        code = (
            "too-large" if error.status_code == 413 else HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
        )
        if isinstance(error.__cause__, RecursionError):
            return response(Invalid(f"The body is nested more than {MAX_DEPTH} levels deep."))
        return JSONResponse({"code": code, "message": f"{error.detail}."}, error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def unexpected(_: HTTPConnection, error: Exception) -> JSONResponse:
        return JSONResponse({"code": "internal", "message": "Perdure failed. The server's log says why."}, 500)
