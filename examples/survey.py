"""Survey files and folders with a network of agents.

    python examples/survey.py PATH...

Each file is one run. A reader loads it, three analysers look at it side by side, and a gatherer ends the run
with their findings. A subscription to the results shows progress. `--graph` prints the network.
"""

import argparse
import ast
import os
import re
import sys
import time
import tokenize
import warnings
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import msgspec
import trio

from m4trix_trio import AgentNetwork, Context, Envelope, NetworkSetup, Plane, RunFailedError, agent, event, proxy
from m4trix_trio.stores import MemoryStore

MAX_FILE_BYTES = 2_000_000
FILES_AT_ONCE = 8
TOP = 5


@event("file")
class File(msgspec.Struct, frozen=True):
    path: bytes  # a file's name need not be valid Unicode


@event("source")
class Source(msgspec.Struct, frozen=True):
    text: str
    is_python: bool


@event("size")
class Size(msgspec.Struct, frozen=True):
    lines: int
    blank: int
    words: int


@event("markers")
class Markers(msgspec.Struct, frozen=True):
    found: tuple[str, ...]


@event("structure")
class Structure(msgspec.Struct, frozen=True):
    functions: tuple[tuple[int, str], ...] = ()  # lines and name
    classes: int = 0
    imports: tuple[str, ...] = ()
    broken: bool = False


@event("surveyed")
class Surveyed(msgspec.Struct, frozen=True):
    size: Size
    markers: Markers
    structure: Structure


@event("skipped")
class Skipped(msgspec.Struct, frozen=True):
    reason: str


def load(path: Path) -> Source | Skipped:
    is_python = path.suffix == ".py"
    try:
        if not path.is_file():
            return Skipped("not a regular file")
        if path.stat().st_size > MAX_FILE_BYTES:
            return Skipped(f"over {MAX_FILE_BYTES // 1_000_000} MB")
        with tokenize.open(path) if is_python else path.open(encoding="utf-8-sig") as file:
            text = file.read()
    except OSError as error:
        return Skipped(error.strerror or "unreadable")
    except (UnicodeError, SyntaxError, LookupError):
        return Skipped("not UTF-8 text")
    return Skipped("not UTF-8 text") if "\0" in text else Source(text, is_python)


@agent
async def reader(ctx: Context[File, Source | Skipped]) -> None:
    ctx.emit(await trio.to_thread.run_sync(load, Path(os.fsdecode(ctx.payload.path))))


@agent
async def counter(ctx: Context[Source, Size]) -> None:
    text = ctx.payload.text
    lines = text.removesuffix("\n").split("\n") if text else []
    ctx.emit(Size(len(lines), sum(not line.strip() for line in lines), len(text.split())))


@agent
async def marker_finder(ctx: Context[Source, Markers]) -> None:
    ctx.emit(Markers(tuple(re.findall(r"\b(?:TODO|FIXME|XXX|HACK)\b", ctx.payload.text))))


def outline(text: str) -> Structure:
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Structure(broken=True)
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    imports = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imports |= {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    return Structure(
        tuple(((node.end_lineno or 0) - node.lineno + 1, node.name) for node in functions),
        sum(isinstance(node, ast.ClassDef) for node in nodes),
        tuple(sorted({name.partition(".")[0] for name in imports})),
    )


@agent(concurrency=1)  # parsing holds the GIL, so a second thread would only use more memory
async def parser(ctx: Context[Source, Structure]) -> None:
    ctx.emit(await trio.to_thread.run_sync(outline, ctx.payload.text) if ctx.payload.is_python else Structure())


@agent
async def gatherer(ctx: Context[Size | Markers | Structure, Surveyed]) -> None:
    """It keeps no state: the run's history says which findings are in."""
    found = {event.name: event for event in await ctx.history.run()}
    if found.keys() >= {"size", "markers", "structure"}:
        size, markers, structure = found["size"], found["markers"], found["structure"]
        ctx.emit(Surveyed(size.decode(Size), markers.decode(Markers), structure.decode(Structure)))


def wire(net: NetworkSetup) -> None:
    sources = net.create_channel("sources").events(Source)
    findings = net.create_channel("findings")
    results = net.create_channel("results").events(Surveyed, Skipped).proxy(proxy.custom("progress"))
    net.register_agent(reader).subscribe(net.main_channel).publish_to(sources, results)
    for analyser in counter, marker_finder, parser:
        net.register_agent(analyser).subscribe(sources).publish_to(findings)
    net.register_agent(gatherer).subscribe(findings).publish_to(results)
    net.ends_on(Surveyed)
    net.ends_on(Skipped)


# Nobody reads a finished run's history, so the store need not keep the text of many files.
network = AgentNetwork.setup(wire, store=MemoryStore(max_contexts=1))


class Report:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.markers: Counter[str] = Counter()
        self.imports: Counter[str] = Counter()
        self.files: Counter[str] = Counter()
        self.functions: Counter[str] = Counter()
        self.skipped: dict[str, list[str]] = {}

    def add(self, name: str, result: Surveyed | Skipped) -> None:
        if isinstance(result, Skipped):
            self.skipped.setdefault(result.reason, []).append(name)
            return
        size, structure = result.size, result.structure
        self.totals.update({"files": 1, "lines": size.lines, "blank lines": size.blank, "words": size.words})
        self.totals.update({"Python functions": len(structure.functions), "Python classes": structure.classes})
        self.totals["Python files that do not parse"] += structure.broken
        self.markers.update(result.markers.found)
        self.imports.update(structure.imports)
        self.files[name] = size.lines
        for lines, function in sorted(structure.functions)[-TOP:]:
            self.functions[f"{function} in {name}"] = lines

    def lines(self) -> Iterator[str]:
        skipped = {f"{reason}, such as {min(names)}": len(names) for reason, names in self.skipped.items()}
        yield "Totals"
        yield from (f"{number:>12,}  {what}" for what, number in (self.totals or {"files": 0}).items())
        for title, counts, most in [
            ("Longest files, in lines", self.files, TOP),
            ("Longest functions, in lines", self.functions, TOP),
            ("Most imported, in files", self.imports, TOP),
            ("Markers", self.markers, None),
            ("Skipped", skipped, None),
        ]:
            if counts:
                yield f"\n{title}"
                ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
                yield from (f"{number:>12,}  {what}" for what, number in ranked[:most])


def printable(path: object) -> str:
    return name if (name := str(path)).isprintable() else ascii(name)


def find_files(roots: list[Path], report: Report) -> list[Path]:
    """Each file once. Inside a folder, hidden entries, caches and links to folders are left out."""

    def unreadable(error: OSError) -> None:
        report.add(printable(error.filename), Skipped(error.strerror or "unreadable"))

    files = [root for root in roots if not root.is_dir()]
    for root in filter(Path.is_dir, roots):
        for folder, folders, names in os.walk(root, onerror=unreadable):
            folders[:] = sorted(name for name in folders if name[0] != "." and name != "__pycache__")
            files += (Path(folder, name) for name in sorted(names) if name[0] != ".")
    return list({os.path.realpath(path): path for path in reversed(files)}.values())


async def show_progress(run_ends: AsyncIterator[Envelope[object]], total: int) -> None:
    on_terminal, done, shown = sys.stderr.isatty(), 0, time.monotonic()
    async for _ in run_ends:
        done += 1
        if done == total or time.monotonic() - shown > (0.1 if on_terminal else 5):
            shown = time.monotonic()
            print(f"{done:,} of {total:,} files", end="\r" if on_terminal and done < total else "\n", file=sys.stderr)


async def survey(roots: list[Path]) -> Report:
    report = Report()
    files = await trio.to_thread.run_sync(find_files, roots, report)
    pending = iter(files)

    async def work(plane: Plane) -> None:
        for path in pending:
            try:
                result = (await plane.execute(File(os.fsencode(path)))).result(Surveyed | Skipped)
            except RunFailedError as error:  # one file's failure costs only that file
                result = Skipped(f"failed with {type(error.__cause__).__name__}")
            report.add(printable(path), result)

    async with (
        network.run() as plane,
        plane.subscribe("results", where=lambda envelope: envelope.name.startswith("m4trix:run.")) as run_ends,
        trio.open_nursery() as progress,
    ):
        progress.start_soon(show_progress, run_ends, len(files))
        async with trio.open_nursery() as workers:
            for _ in range(FILES_AT_ONCE):
                workers.start_soon(work, plane)
        await plane.drain(0)  # ends the subscription
    return report


def main() -> None:
    command = argparse.ArgumentParser(description="Count lines, markers, functions and imports in files and folders.")
    command.add_argument("paths", metavar="PATH", type=Path, nargs="*")
    command.add_argument("--graph", action="store_true", help="print the network as a Mermaid diagram")
    arguments = command.parse_args()
    if arguments.graph:
        print(network.to_mermaid(), end="")
        return
    if not arguments.paths:
        command.error("name at least one file or folder")
    for path in arguments.paths:
        if not os.path.exists(path):
            command.error(f"there is no file or folder {printable(path)}")
    warnings.filterwarnings("ignore", module="<unknown>")  # what ast.parse thinks of the surveyed code
    try:
        print(*trio.run(survey, arguments.paths).lines(), sep="\n")
    except* KeyboardInterrupt:
        raise SystemExit(130) from None


if __name__ == "__main__":
    main()
