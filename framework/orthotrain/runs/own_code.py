"""The code that a config names by its import path: whether to trust it, and whether it changed."""

import ast
import hashlib
import inspect
import symtable
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType

from orthotrain.config import Config
from orthotrain.config.import_paths import import_setting, is_import_path
from orthotrain.errors import UsageError

# The settings that take an import path, or a list of them. A listener is no part of the maths.
_IN_THE_MATHS = (
    *("model._target_", "model.block", "optimizer.name", "optimizer.schedule"),
    *("objective.name", "trainer.callbacks"),
)
IMPORT_SETTINGS = *_IN_THE_MATHS, "trainer.listeners"
_BUILT_IN = "orthotrain", "torch"


def import_paths(config: Config, prefix: str = "") -> list[tuple[str, str]]:
    """Each setting under `prefix` that names code, with the path that it gives."""
    settings, defaults = config.settings(), Config().settings()
    found = []
    for key in IMPORT_SETTINGS:
        if key.startswith(prefix) and (value := settings.get(key)) != defaults.get(key):
            paths = value if isinstance(value, list | tuple) else [value]
            found += [(key, str(x)) for x in paths if is_import_path(x) or key.startswith("model.")]
    return found


def names_own_code(config: Config) -> bool:
    return any(_names(path)[0] not in _BUILT_IN for _, path in import_paths(config))


def working_folder_mark() -> str:
    """Tells this very folder from any other, even from one of the same path on another machine."""
    here = Path.cwd()
    return hashlib.sha256(repr((str(here), here.stat().st_ino)).encode()).hexdigest()


def refuse_untrusted(paths: list[tuple[str, str]], run: Path, *, trained_here: bool) -> None:
    """Refuse the import paths of a stored config that may lead to code which came with the run.

    The user chose what is installed, and what the program has imported already. A file in the
    working folder is the user's only if the run was trained from that folder.
    """
    for key, path in paths:
        if why := _distrust(key, path, run.resolve(), trained_here=trained_here):
            raise UsageError(
                f"{run} has {key}={path}, {why}.\nOpening a run executes nothing that may have "
                "come with it. If you trust it, add --trust-code to sample, eval or export, "
                "trust_code=true to other commands, or trust_code=True in a script."
            )


def _distrust(key: str, path: str, run: Path, *, trained_here: bool) -> str | None:
    names, unfit = _names(path), "which is no model, optimizer or schedule"
    if names[0] in sys.stdlib_module_names or "__main__" in names[1:]:
        return unfit
    if not (files := list(_files_run_by(names))):
        return None  # whatever builds it will say that it can't be imported
    if names[0] not in _BUILT_IN:
        if inside := [file for file in files if run in file.resolve().parents]:
            return f"which would run {inside[-1]}, a file inside the run's folder"
        first = Path.cwd() / names[0]
        is_local = first in (files[-1].with_suffix(""), *files[-1].parents)
        if is_local and not trained_here and files[-1] not in _imported_files():
            return f"which would run {files[-1]}, and the run wasn't trained from this folder"
    # A path can go on through whatever a module has imported, as torch.os.kill does.
    target = import_setting(key, path)
    owner = target.__module__ if inspect.isroutine(target) or inspect.isclass(target) else ""
    return unfit if (owner or "").partition(".")[0] in sys.stdlib_module_names else None


def _names(path: str) -> list[str]:
    return path.replace(":", ".").split(".")


def _files_run_by(names: list[str]) -> Iterator[Path]:
    """The files that importing a dotted path would execute, found without executing any."""
    if not all(name.isidentifier() for name in names):
        return
    module = sys.modules.get(names[0])
    spec = getattr(module, "__spec__", None) if module else find_spec(names[0])
    if not module and (spec is None or spec.origin is None):  # as `import_named` would look
        spec = PathFinder.find_spec(names[0], [*sys.path, str(Path.cwd())]) or spec
    for name in *names[1:], None:
        if spec is None:
            return
        if spec.origin:
            yield Path(spec.origin).absolute()
        places = list(spec.submodule_search_locations or ())
        spec = PathFinder.find_spec(name, places) if name else None


def _imported_files() -> set[Path]:
    modules = [one for one in list(sys.modules.values()) if type(one) is ModuleType]
    return {Path(file).absolute() for one in modules if (file := vars(one).get("__file__"))}


def code_digests(config: Config) -> Mapping[str, str]:
    """For each "key=path" that is part of the maths, a digest of the code behind it.

    It covers the definition, and those that it uses from the user's other modules. Comments,
    docstrings, layout and the rest of the file don't count. Code with no source file has none.
    """
    digests = {}
    for key, path in import_paths(config):
        if key in _IN_THE_MATHS and _names(path)[0] not in (*_BUILT_IN, *_built_in_plugins()):
            with suppress(UsageError):  # whatever builds it will say why it can't be imported
                import_setting(key, path)
            module, _, name = path.replace(":", ".").rpartition(".")
            while module and module not in sys.modules:  # as for a class's method
                module, _, name = module.rpartition(".")
            if found := sorted(_definitions(module, {name}, _names(path)[0], set())):
                digests[f"{key}={path}"] = hashlib.sha256("\n".join(found).encode()).hexdigest()
    return digests


def _built_in_plugins() -> set[str]:
    """Their packages. An upgrade changes their code, and must refuse no resume."""
    plugins = entry_points(group="orthotrain")
    return {x.module for x in plugins if x.dist and x.dist.name == "orthotrain"}


def _definitions(
    name: str, wanted: set[str], package: str, seen: set[tuple[str, str | int]]
) -> Iterator[str]:
    """The statements of a module that define `wanted`, and all that they use in turn.

    Of installed packages it enters only `package`, so that upgrading a library refuses nothing.
    """
    module, top = sys.modules.get(name), name.partition(".")[0]
    file = Path(getattr(module, "__file__", None) or "")
    is_library = top in (*_BUILT_IN, *sys.stdlib_module_names) or "site-packages" in file.parts
    if not wanted or (is_library and top != package) or file.suffix != ".py" or not file.is_file():
        return
    statements = ast.parse(file.read_bytes()).body
    todo = [(one, set[str]()) for one in sorted(wanted)]  # each name, and the attributes beside it
    while todo:
        used, attributes = todo.pop()
        for node in statements:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for source, names in _imported(node, used, attributes, module):
                    new = {one for one in names if (source, one) not in seen}
                    seen.update((source, one) for one in new)
                    yield from _definitions(source, new, package, seen)
            elif used in _defined_by(node) and (mark := (name, node.lineno)) not in seen:
                seen.add(mark)
                yield (text := _without_docstrings(node))
                named = {x.attr for x in ast.walk(node) if isinstance(x, ast.Attribute)}
                todo += [(one, named) for one in _globals(symtable.symtable(text, name, "exec"))]


def _defined_by(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return {x.id for target in targets for x in ast.walk(target) if isinstance(x, ast.Name)}


def _imported(
    node: ast.Import | ast.ImportFrom, used: str, attributes: set[str], module: ModuleType | None
) -> Iterator[tuple[str, set[str]]]:
    """The modules in which an import finds the name `used`, each with the names wanted there."""
    for alias in node.names:
        if isinstance(node, ast.Import):
            if used == (alias.asname or alias.name.partition(".")[0]):
                yield alias.name, attributes
        elif alias.name == "*" or used == (alias.asname or alias.name):
            relative = "." * node.level + (node.module or "")
            source = resolve_name(relative, getattr(module, "__package__", None))
            name = alias.name if alias.asname else used
            yield source, {name}
            yield f"{source}.{name}", attributes


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {x.get_name() for x in scope.get_symbols() if x.is_global() and x.is_referenced()}
    return own.union(*map(_globals, scope.get_children()))


def _without_docstrings(node: ast.stmt) -> str:
    for part in ast.walk(node):
        if isinstance(part, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(part):
            part.body = part.body[1:] or [ast.Pass()]
    return ast.unparse(node)
