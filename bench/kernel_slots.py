"""Joins a kernel's machine code to the emulator's trip counts, through the scopes of its source.

A copy of the sources gets braces around every branch and loop. nvcc compiles that copy with line
information, which puts each instruction in a nest of scopes. The emulator runs it with a marker in each
scope, which counts how often a warp enters each nest. docs/cuda.md says what this leaves out.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build" / "counts"
PLAIN, MARKED = BUILD / "plain", BUILD / "marked"

STYLE = (
    "{BasedOnStyle: Google, ColumnLimit: 9999, InsertBraces: true, AllowShortBlocksOnASingleLine: Never, "
    "AllowShortIfStatementsOnASingleLine: Never, AllowShortLoopsOnASingleLine: false, "
    "AllowShortLambdasOnASingleLine: None, AllowShortFunctionsOnASingleLine: None}"
)
MARKER = """#pragma once
void enter_scope(int scope), leave_scope();
struct Marker {
  explicit Marker(int scope) { enter_scope(scope); }
  ~Marker() { leave_scope(); }
};
"""
OPENS_SCOPE = re.compile(r"\s*(\} else\b|(if|for|while) \(|__global__ )(?! if constexpr)")
DISPATCHES = re.compile(r"\s*return visit(or|_mode)\b")

Nest = tuple[int, ...]


@dataclass(frozen=True)
class Scope:
    file: str
    lines: range
    unrolled: bool = False
    heading: tuple[str, int] | None = None  # of a loop


def tool(name: str) -> str:
    """From this Python's environment, where pip puts it, or else from PATH."""
    places = [Path(sys.executable).parent, *Path(sysconfig.get_path("platlib")).glob("nvidia/*/bin")]
    program = shutil.which(name, path=":".join(map(str, places))) or shutil.which(name)
    if program is None:
        raise SystemExit(
            f"counting needs {name}: the CUDA toolkit, and `pip install '.[dev]' nvidia-cuda-nvdisasm`"
        )
    return program


def output(*command: str | Path) -> str:
    environment = os.environ | {"LD_PRELOAD": ""}  # nvcc crashes under the emulator's sanitizer
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def update(path: Path, text: str) -> None:
    """Leaves an unchanged file alone, so that nothing is rebuilt from it."""
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def mark(name: str, text: str, scopes: list[Scope]) -> str:
    """Adds the file's scopes to `scopes`, and returns it with a marker in each."""
    lines = text.splitlines()
    marked = lines.copy()
    for first, line in enumerate(lines):
        marker = f" const Marker marker{len(scopes)}({len(scopes)});"
        if DISPATCHES.match(line):
            marked[first] = f"{{{marker}{line} }}"
            scopes.append(Scope(name, range(first + 1, first + 2)))
        elif OPENS_SCOPE.match(line) and line.endswith("{"):
            closing = line[: len(line) - len(line.lstrip())] + "}"
            last = next(k for k in range(first + 1, len(lines)) if lines[k].startswith(closing))
            # The heading of a loop runs with its body, and that of a branch runs before it.
            branch = line.lstrip().startswith(("if", "}"))
            marked[first] += marker
            end = last + 1 if "else" in lines[last] else last + 2
            unrolled, heading = lines[first - 1] == "#pragma unroll", None if branch else (name, first + 1)
            scopes.append(Scope(name, range(first + 1 + branch, end), unrolled, heading))
    return "\n".join(['#include "../marker.h"', *marked, ""])


def copy_sources() -> list[Scope]:
    scopes: list[Scope] = []
    update(MARKED / "marker.h", MARKER)
    update(MARKED / "kernels/probe.cpp", (ROOT / "bench/kernel_probe.cpp").read_text())
    for path in sorted([*ROOT.glob("kernels/*.cu*"), *ROOT.glob("kernels/*.h"), *ROOT.glob("src/*.h")]):
        text = output(tool("clang-format"), f"--style={STYLE}", path)
        plain = re.sub(r"switch \(header\.(dtype|mode)\)", lambda match: f"switch ({match[1].upper()})", text)
        plain = plain.replace("visit_float(job.header.dtype,", "visit_float(DTYPE,")
        update(PLAIN / path.relative_to(ROOT), plain)
        update(MARKED / path.relative_to(ROOT), mark(path.name, text, scopes))
    return scopes


def disassemble(kernel: str, dtype: str, mode: str) -> str:
    """With one quantizer alone, named as in src/format.h.

    Line information names a caller by its line, which all instantiations of a template share, so it does not
    tell the quantizers of the full build apart.
    """
    cubin = BUILD / f"{kernel}-{dtype}-{mode}.cubin"
    if not cubin.exists() or any(path.stat().st_mtime > cubin.stat().st_mtime for path in PLAIN.glob("*/*")):
        flags = ["-std=c++17", "-O3", "-fmad=false", "-arch=sm_90", "-lineinfo", "-cubin"]
        flags += [f"-DDTYPE=Dtype::k{dtype}", f"-DMODE=Mode::k{mode}"]
        output(tool("nvcc"), *flags, PLAIN / f"kernels/{kernel}.cu", "-o", cubin)
    return output(tool("nvdisasm"), "--print-code", "--print-line-info-inline", cubin)


@dataclass(frozen=True)
class Instruction:
    text: str
    nest: Nest
    heading: bool  # it belongs to the heading of the innermost loop, which runs even when the body does not


BasicBlock = list[Instruction]


def basic_blocks(listing: str, scopes: list[Scope]) -> list[BasicBlock]:
    around: dict[tuple[str, int], list[int]] = {}
    for number, scope in enumerate(scopes):
        for line in scope.lines:
            around.setdefault((scope.file, line), []).append(number)

    blocks: list[BasicBlock] = [[]]
    frames: list[tuple[str, int]] = []
    nest: Nest = ()
    heading = False
    for text in listing.splitlines():
        if place := re.match(r'\s*//## File "(.*?)", line (\d+)', text):
            frames.insert(0, (Path(place[1]).name, int(place[2])))
        elif instruction := re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?) ?;", text):
            # Code that the compiler writes itself, such as a division, names only the kernel's own line. It
            # stays with the code before it.
            if len(frames) > 1 or not nest:
                # A lambda's lines lie inside scopes that its caller's frames have named already.
                nest = tuple(dict.fromkeys(scope for frame in frames for scope in around.get(frame, [])))
                heading = bool(nest) and scopes[nest[-1]].heading in frames
            frames = []
            blocks[-1].append(Instruction(instruction[1], nest, heading))
            if re.search(r"\b(BRA|BRX|EXIT)\b", instruction[1]):
                blocks.append([])
        elif text.startswith(".L_x_"):
            blocks.append([])
        elif text.startswith("$__internal"):  # subroutines for the slow cases of division follow the kernel
            break
    # COLLECTIVE marks spare copies of shuffles, for a warp that has split before one.
    return [block for block in blocks if block and not any("COLLECTIVE" in each.text for each in block)]


def runs(block: BasicBlock, scopes: list[Scope], entries: Mapping[Nest, int]) -> float:
    """How often a basic block runs. The median disregards what the compiler moved in from other scopes.

    Instructions with a predicate have no say, since they are issued even where their branch is not taken.
    """

    def runs_of(nest: Nest) -> float:
        count = float(entries.get(nest, 0))
        for depth, scope in enumerate(nest):
            if count and scopes[scope].unrolled:  # each iteration has a copy of the code to itself
                count *= entries[nest[:depth]] / entries[nest[: depth + 1]]
        return count

    plain = [each for each in block if not each.text.startswith("@")] or block
    return median_high(max(runs_of(each.nest), each.heading * runs_of(each.nest[:-1])) for each in plain)


def issued(blocks: list[BasicBlock], scopes: list[Scope], entries: Mapping[Nest, int]) -> float:
    """`entries` are those of one kernel. A busy loop without code means wrong line information."""
    placed = {each.nest[:depth] for block in blocks for each in block for depth in range(len(each.nest) + 1)}
    for nest, count in entries.items():
        scope = scopes[nest[-1]]
        if scope.heading and not scope.unrolled and count >= entries[nest[:1]] > 0 and nest not in placed:
            raise LookupError(f"no machine code was found for the loop at {scope.heading}")
    return sum(len(block) * runs(block, scopes, entries) for block in blocks)
