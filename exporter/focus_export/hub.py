"""Ask the model hub without waiting on its retries, and explain why a download failed."""

import errno
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

NO_ROOM = "Not enough free disk space"  # how the hub client's warning starts


def ask(model: str, name: str, revision: str | None) -> None:
    """Fails at once, where a download would retry for minutes."""
    url = hf_hub_url(model, name, revision=revision)
    with suppress(hub_errors.RemoteEntryNotFoundError):  # the download records that
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def fault(error: BaseException, option: str, revision: str | None) -> str | None:
    """The cause and remedy of a failed download, which its callers may have wrapped."""
    folder = f"or give {option} a folder."
    token = "Correct HF_TOKEN, or run `hf auth login`."
    match error:
        case hub_errors.HfHubHTTPError(response=response) if (
            response.status_code == 401 and "authorization" in response.request.headers
        ):
            return f"the hub refused the token. {token}"
        case UnicodeEncodeError() if "authorization" in str(error):
            return f"the token has a character that no token has. {token}"
        case hub_errors.GatedRepoError():
            return "it is gated. Accept its terms on the hub, then run `hf auth login`."
        case hub_errors.RepositoryNotFoundError() | hub_errors.HFValidationError():
            return (
                "it is neither a folder nor a model on the hub. Check the spelling, or run "
                "`hf auth login` if it is private."
            )
        case hub_errors.RevisionNotFoundError():
            return f"the hub no longer has commit {revision}. Export again, {folder}"
        case hub_errors.HfHubHTTPError(response=response) if response.status_code == 429:
            return "the hub is limiting requests. Wait a few minutes, or run `hf auth login`."
        case hub_errors.HfHubHTTPError(response=response):
            answer = f"{response.status_code}, {error.server_message or response.reason_phrase}"
            remedy = "Try later" if response.is_server_error else "Check your account's access"
            return f"the hub answered {answer.rstrip('.')}. {remedy}, {folder}"
        case hub_errors.OfflineModeIsEnabled():
            return f"HF_HUB_OFFLINE forbids the network. Unset it, {folder}"
        case httpx.TransportError():
            return (
                f"the connection to the hub failed ({error}). Check the network and run this "
                f"again, {folder}"
            )
    # By its text, as Xet's errors have no errno.
    if any(text in str(error) for text in (NO_ROOM, os.strerror(errno.ENOSPC))):
        return (
            f"the disk of {constants.HF_HUB_CACHE} is too full. Free some space, or set "
            "HF_HUB_CACHE to a folder on another."
        )
    return fault(error.__cause__, option, revision) if error.__cause__ else None


@contextmanager
def downloading() -> Iterator[None]:
    """Refuses a file that cannot fit, and keeps each attempt to resume one off the screen."""

    def is_news(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("Error while downloading")

    logger = logging.getLogger("huggingface_hub.file_download")
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", NO_ROOM)
            # Some mounts always report none. If it is true, the first write fails.
            warnings.filterwarnings("ignore", rf"{NO_ROOM}.* only has 0\.00 MB")
            yield
    finally:
        logger.removeFilter(is_news)
