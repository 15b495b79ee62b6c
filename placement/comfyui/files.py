"""From the name in a workflow to a file in ComfyUI's model folders. A name is never used as a path."""

import os

import folder_paths
import nodes

from ..errors import StagehandError

FOLDERS = ("checkpoints", "diffusion_models", "text_encoders", "vae", "vae_approx")


def file_names() -> list[str]:
    """What the stock loaders list. Of vae_approx that is only the files that are whole VAEs."""
    vaes = set(nodes.VAELoader.INPUT_TYPES()["required"]["vae_name"][0])
    listed = ((folder, name) for folder in FOLDERS for name in folder_paths.get_filename_list(folder))
    return list(dict.fromkeys(name for folder, name in listed if folder != "vae_approx" or name in vaes))


def matches(name: str, folder: str = "auto") -> dict[str, str]:
    """The paths that the name could mean, by folder."""
    wanted = name.replace("\\", "/")
    folders = FOLDERS if folder == "auto" else (folder,)
    found = {each: path for each in folders if (path := _listed_path(each, wanted))}
    prefix, _, rest = wanted.partition("/")
    if not found and prefix in folders and (path := _listed_path(prefix, rest)):
        return {prefix: path}
    return found


def missing_message(name: str, folder: str = "auto") -> str:
    places = ", ".join(FOLDERS if folder == "auto" else (folder,))
    return (
        f"ModelConfig: there is no {name!r} in ComfyUI's model folders ({places}). "
        "Put the file there, or choose one from the list."
    )


def find(name: str, folder: str) -> tuple[str, str]:
    """The file's folder and path."""
    if folder not in ("auto", *FOLDERS):
        raise StagehandError(f"ModelConfig: folder is {folder!r}. Use auto or one of {', '.join(FOLDERS)}.")
    found = matches(name, folder)
    if not found:
        raise StagehandError(missing_message(name, folder), "missing_file")
    # Extra model paths often list one directory under several folders.
    if len({os.path.realpath(path) for path in found.values()}) > 1:
        raise StagehandError(
            f"ModelConfig: {name} is in both {' and '.join(found)}. Set folder to one of them.", "conflict"
        )
    return next(iter(found.items()))


def _listed_path(folder: str, name: str) -> str | None:
    for listed in folder_paths.get_filename_list(folder):
        if listed.replace("\\", "/") == name:
            path: str | None = folder_paths.get_full_path(folder, listed)
            return path
    return None
