"""The label that a request has in logs and in its response."""

from tandem.errors import FieldError

_MOST_CHARACTERS = 256


def check_request_id(request_id: str) -> None:
    if len(request_id) > _MOST_CHARACTERS:
        raise FieldError("request_id", f"got {len(request_id)} characters; at most {_MOST_CHARACTERS} are allowed")
