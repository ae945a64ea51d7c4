"""The numbers and names that messages use."""

DEFAULT_TTL = 43_200
SERVER_NODE_ID = 2**64 - 1


class MessageType:
    """The categories of messages. A message's type is one, perhaps with a dot and an action."""

    TRAIN = "train"
    EVALUATE = "evaluate"
    QUERY = "query"
    SYSTEM = "system"  # The grid's own, which no node handles.


class MessageTypeLegacy:
    """The other types of message that a classic client answers."""

    GET_PROPERTIES = "get_properties"
    GET_PARAMETERS = "get_parameters"


class SType:
    """How the bytes of an `Array` are to be read."""

    NUMPY = "numpy.ndarray"


class ErrorCode:
    """The codes of the errors that the runtime and the built-in mods reply with."""

    UNKNOWN = 0
    LOAD_CLIENT_APP_EXCEPTION = 1
    CLIENT_APP_RAISED_EXCEPTION = 2
    MESSAGE_UNAVAILABLE = 3
    REPLY_MESSAGE_UNAVAILABLE = 4
    NODE_UNAVAILABLE = 5
    MOD_FAILED_PRECONDITION = 6
    INVALID_FAB = 7
    CLIENT_APP_CRASHED = 8
