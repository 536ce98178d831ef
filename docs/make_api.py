"""Writes api.md from the package's source. Run `python docs/make_api.py` after changing a signature or a docstring.

It parses the package and imports none of it, so it needs no extra, and every Python version gives the same page.
A constant or a field is described by the `#:` comment above it.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"

#: Each module as users name it, and where its `__all__` is.
MODULES = {
    "m4trix_trio": "m4trix_trio",
    "m4trix_trio.proxy": "m4trix_trio.wiring.proxy",
    "m4trix_trio.strategies": "m4trix_trio.folds.strategies",
    "m4trix_trio.stores": "m4trix_trio.stores",
    "m4trix_trio.transports": "m4trix_trio.transports",
    "m4trix_trio.aio": "m4trix_trio.aio",
    "m4trix_trio.http": "m4trix_trio.http",
    "m4trix_trio.assistant": "m4trix_trio.assistant",
    "m4trix_trio.testing": "m4trix_trio.testing",
    "m4trix_trio.observe.otel": "m4trix_trio.observe.otel",
}

#: Classes that users are handed and never call, so the page leaves out their constructors.
HANDED_OUT = {
    *("AgentNetwork", "Binding", "Bridge", "Channel", "ExposedNetwork", "Feed", "Fold", "History", "NetworkSetup"),
    *("Plane", "Run", "Session", "SqlStore", "Toolbox", "ToolContext", "EventStream"),
}

#: Members that only the package's other modules use.
INTERNAL = {
    "Agent": "all_emits hears may_compact only_replies_with",
    "Binding": "lands_on task_name",
    "Context": "live_host",
    "ContextView": "fit new_budget",
    "Envelope": "copier copy data seq stamp time to_stored",
    "ExposedNetwork": "__call__",
    "Fold": "apply begin codec left_out put_in_use resume snapshot specs state_type",
    "Limits": "override",
    "ModelUsage": "plus",
    "Outcome": "end_event",
    "SegmentedFold": "has_summary",
    "StoredEvent": "data seq stamp time to_envelope",
    "Tool": "call input is_async output",
    "Usage": "merged of",
}

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Definition:
    """A name, and the statement of `module` that defines it. If the name is a module, that is all of it."""

    name: str
    module: str
    node: ast.AST

    @property
    def doc(self) -> str:
        if isinstance(self.node, ast.Assign | ast.AnnAssign):
            above = reversed(source_of(self.module).splitlines()[: self.node.lineno - 1])
            comments = takewhile(lambda line: line.startswith("#:"), map(str.strip, above))
            return " ".join(reversed([line[2:].strip() for line in comments]))
        return ast.get_docstring(self.node) or ""

    @property
    def bases(self) -> list["Definition"]:
        """Those of a class's direct bases that the package defines."""
        names = (ast.unparse(base).partition("[")[0] for base in getattr(self.node, "bases", ()))
        return [base for name in names if (base := find(self.module, name))]

    @property
    def members(self) -> dict[str, "Definition"]:
        """What a class defines, with what it takes from private bases."""
        found = {name: each for base in self.bases if base.name[0] == "_" for name, each in base.members.items()}
        return found | {name: Definition(name, self.module, node) for name, node in defined(self.node).items()}

    def inherits(self, name: str) -> bool:
        return any(base.inherits(name) or (base.name[0] != "_" and name in base.members) for base in self.bases)

    @property
    def is_error(self) -> bool:
        return self.name == "M4trixError" or any(base.is_error for base in self.bases)


def path_of(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def source_of(module: str) -> str:
    return path_of(module).read_text(encoding="utf-8")


@cache
def tree_of(module: str) -> ast.Module:
    return ast.parse(source_of(module))


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.With):
            yield from statements(node.body + getattr(node, "orelse", []))
        else:
            yield node


def defined(scope: ast.AST) -> dict[str, ast.AST]:
    """Each name's last definition, which for an overloaded function is the one that runs."""
    found: dict[str, ast.AST] = {}
    for node in statements(getattr(scope, "body", [])):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                found[name] = node
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                found[name] = node
    return found


def find(module: str, name: str) -> Definition | None:
    """Follow imports to where the name is defined. None if that is outside the package."""
    if node := defined(tree_of(module)).get(name):
        return Definition(name, module, node)
    for node in statements(tree_of(module).body):
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            folders = path_of(module).relative_to(ROOT).parts[: -node.level] if node.level else ()
            origin = ".".join(filter(None, [*folders, node.module]))
            if origin.partition(".")[0] == "m4trix_trio":
                if origin != module and (found := find(origin, name)):
                    return found
                return Definition(name, f"{origin}.{name}", tree_of(f"{origin}.{name}"))
    return None


def exports(module: str) -> list[Definition]:
    names = ast.literal_eval(defined(tree_of(module))["__all__"].value)
    if lost := [name for name in names if find(module, name) is None]:
        raise LookupError(f"{module} exports {lost}, which it neither defines nor imports from the package.")
    return [find(module, name) for name in sorted(names, key=lambda name: (name.lower(), name))]


def public_members(owner: Definition) -> list[Definition]:
    """An override with no docstring is left to its base."""
    members = owner.members.values() if isinstance(owner.node, ast.ClassDef) else ()
    public = (each for each in members if each.name[0] != "_" or each.name == "__call__")
    return [each for each in public if each.doc or not owner.inherits(each.name)]


def undocumented() -> list[str]:
    """The public names, methods and properties that have no docstring."""
    missing = set()
    for module in MODULES.values():
        for each in exports(module):
            if not each.doc:
                missing.add(f"{each.module}.{each.name}")
            methods = (member for member in public_members(each) if isinstance(member.node, Function))
            missing.update(f"{method.module}.{each.name}.{method.name}" for method in methods if not method.doc)
    return sorted(missing)


def code(node: ast.AST) -> str:
    return ast.unparse(node).replace("'", '"')


def default(module: str, node: ast.expr) -> str:
    """A named constant is shown by its value, if that is short."""
    constant = find(module, node.id) if isinstance(node, ast.Name) else None
    value = getattr(constant and constant.node, "value", None)
    return code(value if isinstance(value, ast.Constant | ast.BinOp) and len(code(value)) < 30 else node)


def parameters(each: Definition) -> str:
    def one(arg: ast.arg, value: ast.expr | None = None) -> str:
        return code(arg) + ("" if value is None else (" = " if arg.annotation else "=") + default(each.module, value))

    args = each.node.args
    positional = args.posonlyargs + args.args
    parts = list(map(one, positional, [None] * (len(positional) - len(args.defaults)) + args.defaults))
    if args.posonlyargs:
        parts.insert(len(args.posonlyargs), "/")
    if args.vararg or args.kwonlyargs:
        parts.append("*" + (one(args.vararg) if args.vararg else ""))
    parts += map(one, args.kwonlyargs, args.kw_defaults)
    if args.kwarg:
        parts.append("**" + one(args.kwarg))
    return ", ".join(parts[1:] if positional and positional[0].arg in ("self", "cls") else parts)


def attributes(each: Definition) -> list[str]:
    """The public attributes that a class's constructor sets."""
    nodes = ast.walk(each.members["__init__"].node) if "__init__" in each.members else ()
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return sorted({node.attr for node in stored if code(node.value) == "self" and node.attr[0] != "_"})


def signature(each: Definition) -> str:
    node = each.node
    if isinstance(node, ast.AnnAssign):
        plain = node.value is not None and not isinstance(node.value, ast.Call | ast.List)
        return f"{each.name}: {code(node.annotation)}" + (f" = {code(node.value)}" if plain else "")
    if not isinstance(node, Function):
        return code(node)
    decorators = [code(decorator) for decorator in node.decorator_list]
    returns = code(node.returns).strip('"') if node.returns else ""
    if any(decorator.endswith("property") for decorator in decorators):
        return f"{each.name}: {returns}"
    call = f"{each.name}({parameters(each)})"
    if "contextmanager" in decorators:
        return f"with {call}"
    if "asynccontextmanager" in decorators or returns.startswith("AbstractAsyncContextManager["):
        entered = returns.partition("[")[2][:-1]
        return f"async with {call}" + ("" if entered in ("None", "object") else f" as {entered}")
    if "Callable[[" in returns and re.search(r"\[\[(Callable|Function|Logic|type)\b", returns):
        return f"@{call}"
    prefix = "classmethod " * ("classmethod" in decorators) + "await " * isinstance(node, ast.AsyncFunctionDef)
    return prefix + call + (f" -> {returns}" if returns not in ("", "None") else "")


def prose(doc: str, indent: str = "") -> str:
    """A docstring's paragraphs, each on one line. An indented one is code, and keeps its lines."""
    paragraphs = [text if text.startswith("    ") else " ".join(text.split()) for text in doc.split("\n\n")]
    return re.sub(r"\n(?=.)", f"\n{indent}", "\n\n".join(paragraphs))


def class_entry(each: Definition) -> Iterator[str]:
    if bases := [f"`{base.name}`" for base in each.bases if base.name[0] != "_"]:
        yield f"A subclass of {' and '.join(bases)}."
    if each.name not in HANDED_OUT and (constructor := each.members.get("__init__")):
        yield f"`{each.name}({parameters(constructor)})`"
    yield prose(each.doc)
    hidden = INTERNAL.get(each.name, "").split()
    members = [member for member in public_members(each) if member.name not in hidden]
    fields = [signature(member) for member in members if isinstance(member.node, ast.AnnAssign) and not member.doc]
    fields += [name for name in attributes(each) if name not in [*hidden, *each.members] and not each.inherits(name)]
    if fields:
        yield "Fields: " + ", ".join(f"`{field}`" for field in fields) + "."
    described = [member for member in members if member.doc or isinstance(member.node, Function)]
    yield "\n".join(
        f"- `{signature(member)}`<br>{prose(member.doc, '  ')}".removesuffix("<br>") for member in described
    )


def error_table(errors: list[Definition]) -> str:
    rows = ["| Error | Derives from | Adds | Meaning |", "|---|---|---|---|"]
    for each in errors:
        bases = (each.bases[0] if each.bases and each.bases[0].name[0] == "_" else each).node.bases
        named = ", ".join(f"`{code(base)}`" for base in bases)
        adds = ", ".join(f"`{name}`" for name in [*attributes(each), *(field.name for field in public_members(each))])
        rows.append(f"| `{each.name}` | {named} | {adds} | {' '.join(each.doc.split())} |")
    return "\n".join(rows)


def blocks() -> Iterator[str]:
    yield "# API reference"
    yield "Made from the docstrings by `python docs/make_api.py`. To change this page, edit those and run it."
    yield " · ".join(f"[`{title}`](#{title.replace('.', '')})" for title in MODULES)
    homes: dict[ast.AST, str] = {}
    for title, module in MODULES.items():
        yield f"## `{title}`"
        yield prose(ast.get_docstring(tree_of(module)) or "")
        if title != module:
            yield f"Import it with `from m4trix_trio import {title.rpartition('.')[2]}`."
        names = [each for each in exports(module) if each.module not in MODULES.values() or each.module == module]
        if again := [f"`{homes[each.node]}.{each.name}`" for each in names if each.node in homes]:
            yield f"It also exports {' and '.join(again)}."
        names = [each for each in names if homes.setdefault(each.node, title) == title]
        for each in names:
            if not each.is_error:
                yield f"### `{each.name}`"
                if isinstance(each.node, ast.ClassDef):
                    yield from class_entry(each)
                else:
                    yield "" if isinstance(each.node, ast.Module) else f"`{signature(each)}`"
                    yield prose(each.doc)
        if errors := [each for each in names if each.is_error]:
            yield f"### Errors of `{title}`"
            yield error_table(errors)


def page() -> str:
    return "\n\n".join(filter(None, blocks())) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
