"""The C++ library as it is installed, and under sanitizers with a fake GPU."""

import subprocess
from contextlib import contextmanager

import pytest

from tests.support.cpp_host import BUILT, ROOT, Host, HostError


@pytest.fixture(scope="session")
def built(once):
    """Brought up to date, so that no test passes on yesterday's sources."""
    if not BUILT.is_dir():
        pytest.skip("the C++ library is not built: run scripts/build-cpp")
    once("c++", lambda _: subprocess.run([ROOT / "scripts/build-cpp"], check=True))
    return BUILT


@pytest.fixture
def start(built, tmp_path):
    """`start(build)` gives a host, which has to end cleanly."""
    hosts = []

    def start_host(build):
        hosts.append(Host(built / build / "host", tmp_path / f"host-{len(hosts)}"))
        return hosts[-1]

    yield start_host
    for each in hosts:
        each.close()


@pytest.fixture
def installed(start):
    return start("installed")


@pytest.fixture
def host(start):
    """Under the address, leak and undefined-behaviour sanitizers."""
    return start("address")


@pytest.fixture
def refused():
    @contextmanager
    def expect(kind, words):
        with pytest.raises(HostError, match=words) as caught:
            yield
        assert caught.value.kind == kind, caught.value

    return expect
