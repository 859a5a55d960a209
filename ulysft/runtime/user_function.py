"""Loads a function of the user's that a setting names, as `file.py:function` or `module:function`."""

import ast
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from ulysft.errors import UserError, describe_error, suggest

_imported_sources: dict[Path, bytes] = {}  # What each file held when this process last loaded a function with it.


class UserFunction:
    """The function `name`, as its file was when this object was made. It can be pickled for worker processes.

    `role` is what messages call it, such as "transform". `digest` covers its file and the user's modules that it
    imports. The code is compiled from the very bytes that were hashed, since an import might reuse an older version.
    """

    def __init__(self, name: str, role: str) -> None:
        self.name = name
        self._role = role
        self._title = f"the {role} {name}"
        location, _, self._function_name = name.rpartition(":")
        self._location = location
        self._search_folder, self._file, self._package = _locate(location, self._title)
        try:
            sources = _read_with_local_imports(self._file, self._search_folder)
        except OSError as error:
            problem = f"Cannot read {error.filename}, which {self._title} needs: {error.strerror}."
            raise UserError(problem, "Check the path. A relative one starts at the current folder.") from None
        _forget_edited_modules(sources)
        self._source = sources[self._file]
        self.digest = xxhash.xxh3_128_hexdigest(b"\0".join([self._function_name.encode(), *sources.values()]))
        self._module_digest = xxhash.xxh3_128_hexdigest(b"\0".join(sources.values()))

        module = self._module()
        if not callable(getattr(module, self._function_name, None)):
            problem = f"{location} has no function {self._function_name}.{suggest(self._function_name, vars(module))}"
            raise UserError(problem, f"Correct {self._title}.")

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(self._module(), self._function_name)

    def describe_failure(self, error: BaseException) -> str:
        """Say that the function has raised `error`, and at which line of the user's file."""
        return f"The {self._role} {self.name} failed with {_describe(error, self._file)}"

    def _module(self) -> ModuleType:
        if _holds_libraries(self._search_folder) and not self._location.endswith(".py"):
            try:  # A library is not edited between two runs, and may rely on being imported under its own name.
                return import_module(self._location)
            except Exception as error:
                problem = f"Importing {self._location} for {self._title} failed with {describe_error(error)}"
                raise UserError(problem, "Fix that error.") from None
        try:
            return _run_module(self._file, self._source, self._package, self._search_folder, self._module_digest)
        except Exception as error:
            problem = f"Importing {self._file} for {self._title} failed with {_describe(error, self._file)}"
            raise UserError(problem, "Fix that error.") from None


def _locate(location: str, title: str) -> tuple[Path, Path, str]:
    """Return the folder in which a file or module finds the user's other modules, its file, and its package."""
    if location.endswith(".py"):
        file = Path(location).expanduser().absolute()
        return file.parent, file, ""
    _make_importable(Path.cwd())
    try:
        spec = find_spec(location)
    except Exception as error:  # Finding a module imports its packages, which may raise anything.
        problem = f"Importing {location} for {title} failed with {describe_error(error)}"
        raise UserError(problem, "Fix that error, or name the function by its file, as in prep.py:clean.") from None
    if spec is None or not (spec.origin or "").endswith(".py"):
        hint = "Install the module, or name the function by its file, as in prep.py:clean."
        raise UserError(f"There is no Python module {location}, which {title} needs.", hint)
    file = Path(str(spec.origin))
    package_depth = len(spec.parent.split(".")) if spec.parent else 0
    return file.parents[package_depth], file, spec.parent or ""


def _holds_libraries(folder: Path) -> bool:
    return "site-packages" in folder.parts


def _make_importable(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # It goes last, so that the user's files cannot hide a library.


def _read_with_local_imports(file: Path, search_folder: Path) -> dict[Path, bytes]:
    """Read a Python file, and each file that it imports from the user's folder, directly or through another."""
    sources = {file: file.read_bytes()}
    if _holds_libraries(search_folder):
        return sources
    importers = [file]  # The list grows as it is walked.
    for importer in importers:
        for module_path in _imported_paths(importer, sources[importer], search_folder):
            for candidate in (module_path.with_name(f"{module_path.name}.py"), module_path / "__init__.py"):
                if candidate not in sources and candidate.is_file():
                    sources[candidate] = candidate.read_bytes()
                    importers.append(candidate)
    return sources


def _imported_paths(file: Path, source: bytes, search_folder: Path) -> Iterator[Path]:
    """Yield the path, without an extension, of each module that a file's import statements may stand for."""
    with suppress(SyntaxError, ValueError):  # Running the file reports these.
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                yield from (search_folder.joinpath(*alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.level < len(file.parents):
                start = file.parents[node.level - 1] if node.level else search_folder
                module_path = start.joinpath(*(node.module or "").split("."))
                yield from (module_path, *(module_path / alias.name for alias in node.names))


def _forget_edited_modules(sources: dict[Path, bytes]) -> None:
    """Have Python import these files again if one has been edited since it was loaded, as happens in a notebook."""
    if any(_imported_sources.get(file, source) != source for file, source in sources.items()):
        file_names = set(map(str, sources))
        for name, module in list(sys.modules.items()):
            if name != "__main__" and getattr(module, "__dict__", {}).get("__file__") in file_names:
                del sys.modules[name]
        _run_module.cache_clear()
    _imported_sources.update(sources)


@cache
def _run_module(file: Path, source: bytes, package: str, search_folder: Path, digest: str) -> ModuleType:
    """Run the source of a user's file as a module, once in each process, however many of its functions are used."""
    _make_importable(search_folder)
    module = ModuleType(f"{package}.user_code_{digest}".lstrip("."))
    module.__file__ = str(file)
    module.__package__ = package
    sys.modules[module.__name__] = module  # Dataclasses and pickle look a module up by its name.
    exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    return module


def _describe(error: BaseException, file: Path) -> str:
    """Describe an error, with the last line of the user's `file` that it has passed through."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    return f"{describe_error(error)} See {file}:{lines[-1]}." if lines else describe_error(error)
