"""Why a file could not be read as its format."""


class Malformed(ValueError):
    """The bytes are not what the format calls for."""


class CutShort(Malformed):
    """The file is sound as far as it goes, and ends too early. Only this makes a file `torn`."""


class PastLimit(Malformed):
    """Reading on would take too much time or memory. The file may well be whole: never wait for it to mend."""
