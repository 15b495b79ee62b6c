"""From the name in a workflow to a file in ComfyUI's model folders. A name is never used as a path."""

import os
import unicodedata
from contextlib import suppress

import folder_paths
import nodes

from ...caches import CacheId, Caches
from ...errors import StagehandError
from ...stock_loaders import STOCK_LOADERS
from ...weights.members import TINY_VAES, shard_names

MAIN_FOLDERS = ("checkpoints", "diffusion_models", "text_encoders", "vae", "vae_approx")
AUXILIARY_FOLDERS = tuple(each.folder for each in STOCK_LOADERS.values())
FOLDERS = (*MAIN_FOLDERS, *AUXILIARY_FOLDERS)

_GGUF_LISTS = CacheId[tuple[dict[str, float], list[str]]](16)  # when each folder changed, and the names


class ModelFolders:
    def __init__(self, caches: Caches) -> None:
        self._caches = caches

    def file_names(self) -> list[str]:
        """What the stock loaders list, and GGUF files. Of a sharded model, only the first shard found."""
        vaes = nodes.VAELoader.INPUT_TYPES()["required"]["vae_name"][0]
        listed = [name for folder in MAIN_FOLDERS[:-1] for name in self._names_in(folder)]
        listed += sorted({*TINY_VAES, *self._names_in("vae_approx")}.intersection(vaes))
        listed += [name for folder in AUXILIARY_FOLDERS for name in self._names_in(folder)]
        models: dict[str, str] = {}
        for name in listed:
            models.setdefault(shard_names(name)[0], name)
        return list(models.values())

    def matches(self, name: str, folder: str = "auto") -> dict[str, str]:
        """The paths that the name could mean, by folder."""
        wanted = _plain(name)
        folders = FOLDERS if folder == "auto" else (folder,)
        found = {each: path for each in folders if (path := self._listed_path(each, wanted))}
        prefix, _, rest = wanted.partition("/")
        if not found and prefix in folders and (path := self._listed_path(prefix, rest)):
            return {prefix: path}
        return found

    def find(self, name: str, folder: str) -> tuple[str, str]:
        """The file's folder and path. Raises if there is none, or more than one."""
        if folder not in ("auto", *FOLDERS):
            valid = ", ".join(FOLDERS)
            raise StagehandError(f"ModelConfig: folder is {folder!r}. Use auto or one of {valid}.")
        # A converted node hides its folder, which must not keep a user from choosing any file on the list.
        found = self.matches(name, folder) or self.matches(name)
        if not found:
            raise StagehandError(missing_message(name, folder), "missing_file")
        # So that a workflow keeps its file when a ControlNet of that name is added.
        found = {each: path for each, path in found.items() if each in MAIN_FOLDERS} or found
        # Extra model paths often list one directory under several folders.
        if len({os.path.realpath(path) for path in found.values()}) > 1:
            message = f"ModelConfig: {name} is in both {' and '.join(found)}. Set folder to one of them."
            raise StagehandError(message, "conflict")
        return next(iter(found.items()))

    def _listed_path(self, folder: str, name: str) -> str | None:
        is_tiny = folder == "vae_approx" and name in TINY_VAES  # the stock loader's name for two files
        for listed in self._names_in(folder):
            if listed.startswith(f"{name}_decoder.") if is_tiny else _plain(listed) == name:
                path: str | None = folder_paths.get_full_path(folder, listed)
                return path
        return None

    def _names_in(self, folder: str) -> list[str]:
        if folder not in folder_paths.folder_names_and_paths:  # this ComfyUI is older than the folder
            return []
        return sorted({*folder_paths.get_filename_list(folder), *self._gguf_names(folder)})

    def _gguf_names(self, folder: str) -> list[str]:
        """ComfyUI's lists leave them out. Adding the extension there would show them in stock loaders too."""
        roots = tuple(root for root in folder_paths.get_folder_paths(folder) if os.path.isdir(root))
        known = self._caches[_GGUF_LISTS].get(roots)
        with suppress(OSError):
            if known and all(os.path.getmtime(each) == time for each, time in known[0].items()):
                return known[1]
        changed_at: dict[str, float] = {}
        names = []
        for root in roots:
            found, folders = folder_paths.recursive_search(root, excluded_dir_names=[".git"])
            names += folder_paths.filter_files_extensions(found, [".gguf"])
            changed_at |= folders
        self._caches[_GGUF_LISTS].pop(roots)
        self._caches[_GGUF_LISTS].put(roots, (changed_at, names))
        return names


def missing_message(name: str, folder: str = "auto") -> str:
    searched = "model folders" if folder == "auto" else f"{folder} folder"
    way_out = "Put the file there, or choose one from the list."
    return f"ModelConfig: there is no {name!r} in ComfyUI's {searched}. {way_out}"


def _plain(name: str) -> str:
    """Windows and macOS spell the same name in ways of their own."""
    return unicodedata.normalize("NFC", name.replace("\\", "/"))
