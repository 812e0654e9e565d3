"""Has the compiler rewrite the graphs that it makes under comet's hooks, and no others."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from itertools import product, starmap
from pathlib import Path

from torch.fx import Graph

from comet import internals
from comet.capture.hooks import PackHook
from comet.compiler.description import GraphOptions
from comet.compiler.partition import Partition
from comet.compiler.rewrite import rewrite
from comet.internals import aot


@cache
def _version() -> str:
    """A hash of the package, so that an upgrade misses the compiler's cache."""
    package = Path(__file__).parents[1]
    files = sorted(package.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _rewrite_if_ours(graphs: aot.PartitionedGraphs) -> bool:
    active = internals.active_pack_hook(while_tracing=True)
    if (options := next((key for key, hook in PACK_HOOKS.items() if hook is active), None)) is None:
        return False
    backend = aot.compiling_backend()
    if backend != "cudagraphs":  # which would replay the ops' kernels without their Python
        rewrite(Partition(*graphs), options, backend == "inductor")
    return True


@cache
def _step_in() -> None:
    aot.after_partitioning(_rewrite_if_ours)


def _identity(label: str) -> Graph:
    """The compiler asks for this before it compiles anything under the hooks. Stepping in any earlier would
    import the compiler into programs that never use it.
    """
    _step_in()
    graph = Graph()
    graph.output(saved := graph.placeholder("saved"))
    aot.add_to_cache_key(saved, f"comet {_version()} {label}")
    return graph


UNPACK_GRAPH: Callable[[], Graph] = partial(_identity, "unpack")
PACK_HOOKS = {
    options: PackHook(partial(_identity, repr(options)))
    for options in starmap(GraphOptions, product((False, True), repeat=2))
}
