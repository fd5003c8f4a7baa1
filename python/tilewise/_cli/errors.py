"""The error that commands raise for anything the user can put right."""


class CommandError(Exception):
    """Printed as one line, with no traceback."""
