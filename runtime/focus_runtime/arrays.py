"""Read a user's `.npy` file."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from focus_runtime.errors import FocusError


def read_array(path: Path) -> np.ndarray:
    """Mapped, so that its shape can be refused before it is read. It is never unpickled."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (ValueError, SyntaxError, TokenError) as error:
        raise FocusError(f"{path} is not a whole .npy file of numbers: {error}") from error
