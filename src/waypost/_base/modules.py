"""Loading the user's own Python file."""

from __future__ import annotations

import sys
import traceback
import types
from pathlib import Path

from waypost._base.errors import UsageError, describe
from waypost._base.text import decode_typed, utf16_of


def load_module(file: str, what: str = "tools file") -> types.ModuleType:
    """Run a file as a module that can import its neighbours."""
    path = Path(file).absolute()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the {what} {file}: {error.strerror}. Check the path.") from None
    name = f"waypost_user_{len(sys.modules)}_{path.stem}"
    module = types.ModuleType(name)
    sys.modules[name] = module
    module.__file__ = str(path)
    sys.path.insert(0, str(path.parent))
    try:
        # Python reads every other encoding itself, by the file's `coding` line.
        source = decode_typed(data) if utf16_of(data) else data
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        where = f" at line {line}" if line else ""
        raise UsageError(f"The {what} {file} failed{where}: {describe(error).rstrip('.')}. Correct it.") from None
    return module
