"""Sets up the peers."""


class MissingError(Exception):
    pass
