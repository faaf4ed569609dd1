"""Holds the rules of CONTRIBUTING.md's layout, which ruff cannot say. `make lint` runs it.

python ci/check_layout.py
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGE = "gnnscatter"
#: A part of the package may import only those after it.
PARTS = (
    "_old_pickles", "ase",
    "testing", "_checkpoint", "io", "_pyg", "nn", "_parallel", "_rules", "ops", "graph", "tensor",
    "_gradients", "comm", "launch", "_cells", "_plan", "_torchlib", "_engine", "mesh", "_meeting",
    "_launchers", "_job", "_level", "_backward", "transport", "_kernels", "_checks", "partition",
    "_generators", "_control", "errors", "_compat",
)  # fmt: skip
#: These may use only what a user's code can: names in the `__all__` of a public module.
AS_A_USER = ("gnnscatter.nn", "apps")
#: The one folder that may use private names of other libraries.
COMPAT = "gnnscatter._compat"
#: Public in spite of their underscore.
ALLOWED = {"_replace", "_asdict", "_fields", "_make", "_exit"}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__") and name not in ALLOWED


class Module:
    def __init__(self, root: Path, path: Path) -> None:
        self.path, self.tree = path.relative_to(root), ast.parse(path.read_text())
        self.folder = self.path.parts[:-1]
        self.parts = self.folder if path.stem == "__init__" else (*self.folder, path.stem)
        self.name = ".".join(self.parts)

    def exports(self) -> list[str]:
        for node in self.tree.body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                return ast.literal_eval(node.value)
        return []

    def imports(self) -> Iterator[tuple[int, tuple[str, ...], str | None]]:
        """The line, the module's absolute name in parts, and the name taken from it."""
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from ((node.lineno, tuple(each.name.split(".")), None) for each in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = self.folder[: len(self.folder) + 1 - node.level] if node.level else ()
                source = (*base, *(node.module.split(".") if node.module else ()))
                yield from ((node.lineno, source, each.name) for each in node.names)

    def own_names(self) -> set[str]:
        """What it defines anywhere: functions, classes, variables, and attributes of `self`."""
        names = set()
        for node in ast.walk(self.tree):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Name(id=name, ctx=ast.Store())
                    | ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store())
                ):
                    names.add(name)
        return names


def import_faults(module: Module, modules: dict[str, Module]) -> Iterator[tuple[int, str]]:
    for line, source, name in module.imports():
        if name and ".".join((*source, name)) in modules:
            source, name = (*source, name), None
        target = modules.get(".".join(source))
        if target is None:
            if not module.name.startswith(COMPAT) and any(map(is_private, (*source, name or ""))):
                yield line, f"{'.'.join(source)}: another library's private names go in {COMPAT}"
            continue
        if name and is_private(name):
            yield line, f"{name} is private to {target.name}"
        for depth, part in enumerate(source):
            if is_private(part) and module.folder[:depth] != source[:depth]:
                yield line, f"import from {'.'.join(source[:depth])}, and not from its {part}"
        inside = (
            len(module.parts) > 1 and len(source) > 1 and source[0] == module.parts[0] == PACKAGE
        )
        if inside and PARTS.index(source[1]) < PARTS.index(module.parts[1]):
            yield line, f"{module.parts[1]} may not import {source[1]}, which is above it"
        home = next((top for top in AS_A_USER if module.name.startswith(top)), None)
        if home and name and not target.name.startswith(home) and name not in _public(modules):
            yield line, f"{home} may use only public names, and {name} is none"


def _public(modules: dict[str, Module]) -> set[str]:
    public = (m for m in modules.values() if not any(map(is_private, m.parts)))
    return {name for module in public for name in module.exports()}


def attribute_faults(module: Module) -> Iterator[tuple[int, str]]:
    own = module.own_names()
    for node in ast.walk(module.tree) if not module.name.startswith(COMPAT) else ():
        match node:
            case (
                ast.Attribute(attr=name)
                | ast.Call(
                    func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                    args=[_, ast.Constant(value=str(name)), *_],
                )
            ) if is_private(name) and name not in own:
                yield node.lineno, f"{name} is private to another module"


def faults(root: Path) -> list[str]:
    found = (Module(root, path) for top in (PACKAGE, "apps") for path in (root / top).rglob("*.py"))
    modules = {module.name: module for module in found}
    return sorted(
        f"{module.path}:{line}: {message}"
        for module in modules.values()
        for line, message in {*import_faults(module, modules), *attribute_faults(module)}
    )


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parent.parent)) or None)
