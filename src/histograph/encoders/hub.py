"""Fetching a file of a published model: the only use of the network."""

from pathlib import Path

from histograph.errors import InputError, briefly
from histograph.progress import log

_LONGEST_WAIT_S = 86_400  # the HTTP client overflows on a timeout that a user set to mean "for ever"


def fetch(repository: str, names: tuple[str, ...]) -> Path:
    """The first of `names` that the repository has. A folder or a cached copy needs no network."""
    if Path(repository).is_absolute():
        found = [Path(repository, name) for name in names if Path(repository, name).is_file()]
        if not found:
            raise InputError(repository, f"holds no {' or '.join(names)}", "Give the model's own folder")
        return found[0]

    import huggingface_hub
    from huggingface_hub import constants, errors

    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _LONGEST_WAIT_S)
    for name in names:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)
    cause = f"has no {' or '.join(names)}"
    for name in names:
        log.info("Fetching %s of %s", name, repository)
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name))
        except errors.RemoteEntryNotFoundError:
            continue
        except Exception as error:  # the HTTP client's errors come through unwrapped
            cause = f"cannot be downloaded from Hugging Face ({briefly(error)})"
            break
    raise InputError(repository, cause, "Check the name and the connection, or give the file with --weights")
