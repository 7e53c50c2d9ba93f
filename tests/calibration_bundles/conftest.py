import json

import pytest

from focus_export.cli import main


@pytest.fixture
def score(command):
    """The JSON of a `score` command, or its message if it fails."""

    def run(*arguments):
        status, out, err = command(main, "score", *arguments, "--json")
        assert (status == 0) == bool(out)
        return json.loads(out) if out else err

    return run
