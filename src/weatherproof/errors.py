"""The one error that is shown without a traceback."""


class UserError(Exception):
    """An error that the user can fix. Its message names the cause and the remedy."""
