"""The Loader's outputs that it has no file for."""

from typing import NoReturn

from ...errors import StagehandError


class MissingRoleError(StagehandError, AttributeError):
    """Also an AttributeError, because ComfyUI probes every node output with `hasattr`."""


class Missing:
    """Stands in for an output that the Loader has no file for. Only using it is an error."""

    def __init__(self, message: str) -> None:
        self._message = message

    def refuse(self) -> NoReturn:
        raise MissingRoleError(vars(self).get("_message", ""), "missing_role")

    def __getattr__(self, name: str) -> NoReturn:
        self.refuse()
