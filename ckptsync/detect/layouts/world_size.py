"""How many processes a Hugging Face run has, from the opcodes of its `training_args.bin`."""

import re
import zipfile
from typing import BinaryIO, Final

_LIMIT: Final = 1 << 20
# The key, an optional memo opcode, then a one-byte or two-byte integer.
_PROCESSES: Final = re.compile(rb"num_processes(?:q.|r....|\x94)?(?:K(.)|M(..))", re.DOTALL)


def world_size(file: BinaryIO, size: int) -> int | None:
    if size > _LIMIT:
        return None
    try:
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith("/data.pkl")]
            if not members or members[0].compress_type != zipfile.ZIP_STORED:
                return None
            match = _PROCESSES.search(archive.read(members[0]))
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError):
        return None
    return int.from_bytes(match[1] or match[2], "little") if match else None
