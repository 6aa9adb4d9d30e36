"""Errors whose message is meant for the user: one line, with the cause and the remedy."""


class GpuvigilError(Exception):
    """Something outside gpuvigil failed, such as the broker or the driver."""


class InputError(GpuvigilError):
    """A file, flag or setting is wrong."""


class UnreachableError(GpuvigilError):
    """Kafka, or what gives its tokens, does not answer. Unlike a refused login, this may be temporary."""
