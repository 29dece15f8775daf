"""Uploading a model's folder to the Hugging Face Hub."""

from pathlib import Path

from solorl.errors import InputError, RunError


def check_name(repository: str) -> None:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repository)
    except ValueError:
        raise InputError(f"--push-to-hub: {repository!r:.200} cannot name a repository. Give owner/name.") from None


def push(folder: Path, repository: str) -> None:
    """A repository that does not exist is made private."""
    from huggingface_hub import HfApi

    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=True, exist_ok=True)
        hub.upload_folder(
            repo_id=address.repo_id, folder_path=folder, commit_message="Upload a model trained with solorl"
        )
    except Exception as error:  # the hub's client lets through those of its HTTP libraries
        reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise RunError(
            f"The model is in {folder}, but the upload failed ({reason:.300}). Check the name and that HF_TOKEN may "
            f"write, and then run: hf upload {repository} {folder} --private"
        ) from None
