"""Finds plugins: entry points, modules, files, folders and hub repositories."""

import importlib
import importlib.util
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from huggingface_hub import snapshot_download

from engine_service.plugins.registry import Plugins
from tandem.errors import StartupError, first_line

ENTRY_POINT_GROUP = "tandem.plugins"
_HUB_NAME = re.compile(r"(?P<repository>[\w-][\w.-]*/[\w.-]+)(?:@(?P<revision>.+))?")


def load_plugins(plugins: Plugins, sources: list[str], *, trust_remote_code: bool) -> None:
    """Each source is a module with a function `register(plugins)`."""
    for source in [*entry_points(group=ENTRY_POINT_GROUP), *sources]:
        try:
            found = _import(source, trust_remote_code) if isinstance(source, str) else source.load()
            (found.register if isinstance(found, ModuleType) else found)(plugins)
        except StartupError:
            raise
        except Exception as error:
            name = source if isinstance(source, str) else source.name
            raise StartupError(f"The plugin {name} cannot be loaded: {first_line(error)}") from error


def _import(source: str, trust_remote_code: bool) -> ModuleType:
    path = Path(source).expanduser()
    if path.exists():
        return _import_path(path)
    if source.endswith(".py") or source.startswith(("/", ".", "~")):
        raise StartupError(f"The plugin {source} cannot be loaded: there is no such file or folder")
    if hub := _HUB_NAME.fullmatch(source):
        if not trust_remote_code:
            raise StartupError(f"The plugin {source} is not a local path; code from the hub needs --trust-remote-code")
        return _import_path(Path(snapshot_download(hub["repository"], revision=hub["revision"], allow_patterns="*.py")))
    return importlib.import_module(source)


def _import_path(path: Path) -> ModuleType:
    """A folder is imported as a package, so that its files can import each other."""
    file = path
    if path.is_dir():
        file = path / "plugin.py" if (path / "plugin.py").is_file() else path / "__init__.py"
        if not file.is_file():
            raise StartupError(f"The plugin folder {path} has neither plugin.py nor __init__.py")
    name = f"tandem_plugin_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=[str(file.parent)])
    if spec is None or spec.loader is None:
        raise StartupError(f"The plugin {path} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
