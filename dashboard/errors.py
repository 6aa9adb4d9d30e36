"""Every failed request is answered with `{"error": "..."}`."""

from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from gpuvigil.dashboard.parameters import MAXIMA, OutOfRangeError
from gpuvigil.history.rows import NotFoundError
from gpuvigil.schemas.errors import GpuvigilError, InputError


class Error(BaseModel):
    error: str = Field(description="The cause, as a sentence.")


def error_response(message: str, status: int) -> Response:
    return Response(Error(error=message).model_dump_json(), status, media_type="application/json")


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(RequestValidationError)
    async def invalid_parameter(_: Request, error: RequestValidationError) -> Response:
        problem = error.errors()[0]
        name = next((str(each) for each in reversed(problem["loc"]) if isinstance(each, str)), "")
        if problem["type"] == "missing":
            return error_response(f"The parameter {name} is missing.", HTTPStatus.BAD_REQUEST)
        is_number = name in MAXIMA and not problem["type"].startswith(("datetime", "timezone"))
        wrong = OutOfRangeError(name, MAXIMA[name]) if is_number else f"{name} is wrong. {problem['msg']}."
        return error_response(str(wrong), HTTPStatus.BAD_REQUEST)

    @app.exception_handler(GpuvigilError)
    async def failed(_: Request, error: GpuvigilError) -> Response:
        status = HTTPStatus.BAD_REQUEST if isinstance(error, InputError) else HTTPStatus.SERVICE_UNAVAILABLE
        return error_response(str(error), status)

    @app.exception_handler(OutOfRangeError)
    async def out_of_range(_: Request, error: OutOfRangeError) -> Response:
        return error_response(str(error), HTTPStatus.BAD_REQUEST)

    @app.exception_handler(NotFoundError)
    async def not_found(_: Request, error: NotFoundError) -> Response:
        return error_response(str(error), HTTPStatus.NOT_FOUND)

    @app.exception_handler(HTTPStatus.NOT_FOUND)
    async def no_route(_: Request, error: HTTPException) -> Response:
        return error_response("There is nothing at this address.", error.status_code)
