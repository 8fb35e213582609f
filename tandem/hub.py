"""Downloads a model's files from the hub, into the hub's own cache."""

import glob
import logging
from pathlib import Path
from typing import Any, ClassVar

from huggingface_hub import errors as hub_errors
from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tandem.errors import StartupError, first_line

logger = logging.getLogger(__name__)

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja"]
# Subfolders hold other formats of the same model, and so does Mistral's consolidated file.
_OTHER_FORMATS = ["*/*", "consolidated*"]
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


class _DownloadBar(tqdm):
    """Shows only once there are bytes to fetch. The hub's own bars also count off the files that it has."""

    # The hub leaves its bars for the garbage collector to close, which would write over later output.
    opened: ClassVar[list["_DownloadBar"]] = []

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "leave": False})  # type: ignore[no-untyped-call]
        self.opened.append(self)

    def display(self, *args: Any, **kwargs: Any) -> bool:
        return bool(self.unit == "B" and self.total and super().display(*args, **kwargs))


def download_settings(model: str, revision: str | None) -> Path:
    """Fetches all but the weights. The folder is named after the commit."""
    folder = _download(model, revision, _SMALL_FILES)
    try:
        _download(model, folder.name, [_NAMED_TEMPLATES], ignored=[])
    except StartupError:
        # A cache that lacks only these still serves offline.
        logger.warning("The hub did not provide %s of %s, so chats use its main template", _NAMED_TEMPLATES, model)
    return folder


def download_weights(model: str, commit: str) -> None:
    folder = _download(model, commit, [*_SMALL_FILES, "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        _download(model, commit, [*_SMALL_FILES, "pytorch_model*.bin"])


def download_files(model: str, revision: str | None, names: list[str]) -> Path:
    return _download(model, revision, [glob.escape(name) for name in names], ignored=[])


def list_files(model: str, revision: str | None) -> tuple[list[str], bool]:
    """Also says whether the hub answered. If it did not, the files are those in the cache."""
    try:
        return list_repo_files(model, revision=revision), True
    except Exception:
        # This finds the cache's folder, or else names the fault.
        return files_in(download_files(model, revision, [])), False


def files_in(folder: Path) -> list[str]:
    """The parts of a large model may have a folder to themselves."""
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


def _download(model: str, revision: str | None, patterns: list[str], ignored: list[str] = _OTHER_FORMATS) -> Path:
    try:
        folder = snapshot_download(
            model, revision=revision, allow_patterns=patterns, ignore_patterns=ignored, tqdm_class=_DownloadBar
        )
    except hub_errors.GatedRepoError as error:
        raise StartupError(f"{model} is gated: accept its terms on the hub, and set HF_TOKEN") from error
    except hub_errors.RevisionNotFoundError as error:
        raise StartupError(f"--revision: {model} has no branch, tag or commit {revision!r}") from error
    except (hub_errors.HFValidationError, hub_errors.RepositoryNotFoundError) as error:
        raise StartupError(f"{model} is neither a folder nor a model on the hub") from error
    except Exception as error:
        reason = first_line(error.__cause__ or error)
        raise StartupError(f"{model} is not a folder, and the hub did not provide it: {reason}") from error
    finally:
        while _DownloadBar.opened:
            _DownloadBar.opened.pop().close()
    return Path(folder)
