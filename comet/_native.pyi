from typing import overload

CHUNK: int
MAX_VALUES: int
MIN_LAG: int
MAX_LAG: int
LEAST_UNIT: float
RECEIPT_BYTES: int
TALLY_BYTES: int
HAS_CUDA: bool
EMULATED: bool

_Strided = tuple[int, tuple[int, ...]]

_Inputs = tuple[int, int, int, tuple[int, float, float], int]

class CachedTable:
    highest_rate: float
    def __init__(self, front: int = ..., /) -> None: ...
    def rescaled(self, factor: float, /) -> CachedTable: ...
    def observe(self, receipt: int, used_table: bool, /) -> float: ...

class Mapping:
    @overload
    def __init__(self, map: int, dtype: int, row: int, /) -> None: ...
    @overload
    def __init__(self, rows: tuple[int, ...], columns: tuple[int, ...], width: int, span: int, /) -> None: ...

class ConfidenceJob:
    def __init__(
        self, values: int, count: int, dtype: int, axis: tuple[int, int], reading: int, tally: int, /
    ) -> None: ...

class NormSpread:
    def __init__(self, known: int, statistics: int, sharing: int, epsilon: float, /) -> None: ...

class DeviationJob:
    def __init__(self, x: _Strided, dtype: int, spread: NormSpread, /) -> None: ...

class LinesJob:
    def __init__(
        self,
        entries: int,
        dtype: int,
        channels: int,
        weights: int,
        biases: int,
        means: int,
        spread: NormSpread,
        /,
    ) -> None: ...

class AttentionJob:
    def __init__(self, q: _Strided, k: _Strided, v: _Strided, dtype: int, scale: float, /) -> None: ...
    def reals(self) -> int: ...

class EncodeJob:
    def __init__(
        self,
        values: int,
        count: int,
        dtype: int,
        mode: int,
        seed: int,
        unit: float,
        ceiling: float,
        scale: int,
        bounds: int,
        bound_axis: tuple[int, int],
        thresholds: tuple[float, float],
        predictors: int,
        centre_axis: tuple[int, int],
        lag: int,
        huffman: bool,
        table: CachedTable | None,
        mapping: Mapping | None,
        /,
    ) -> None: ...
    def capacity(self) -> int: ...

class PreparedJob:
    front_bytes: int
    def __init__(self, job: EncodeJob, deviations: DeviationJob | None, /) -> None: ...

_Measurement = DeviationJob | AttentionJob | ConfidenceJob | LinesJob

def instruction_sets() -> list[str]: ...
def cpu_encode(job: EncodeJob, stream: int, threads: int, instruction_set: int, /) -> int: ...
def cpu_store(
    job: PreparedJob, inputs: _Inputs, table: CachedTable, threads: int, instruction_set: int, /
) -> tuple[bytes, float]: ...
def cpu_round_trip(
    job: PreparedJob,
    inputs: _Inputs,
    decoded: int,
    mapping: Mapping | None,
    threads: int,
    instruction_set: int,
    /,
) -> None: ...
def cpu_load(
    stream: bytes,
    values: int,
    count: int,
    magnitudes: bool,
    mapping: Mapping | None,
    threads: int,
    instruction_set: int,
    /,
) -> None: ...
def cpu_decode(
    stream: int,
    values: int,
    count: int,
    magnitudes: bool,
    mapping: Mapping | None,
    threads: int,
    instruction_set: int,
    /,
) -> None: ...
def cpu_measure(job: _Measurement, results: int, threads: int, instruction_set: int, /) -> None: ...
def sort_chunks(stream: int, size: int, sorted: int, /) -> bool: ...
def find_fault(stream: int, size: int, /) -> str | None: ...
def cuda_versions() -> tuple[int, int]: ...
def cuda_unavailable_reason() -> str: ...
def cuda_workspace_bytes(job: EncodeJob | PreparedJob, /) -> int: ...
def cuda_store(
    job: PreparedJob,
    inputs: _Inputs,
    table: CachedTable,
    stream: int,
    capacity: int,
    receipt: int,
    workspace: int,
    device: int,
    cuda_stream: int,
    /,
) -> bool: ...
def cuda_round_trip(
    job: PreparedJob,
    inputs: _Inputs,
    decoded: int,
    mapping: Mapping | None,
    workspace: int,
    device: int,
    cuda_stream: int,
    /,
) -> None: ...
def cuda_pin(device: int, address: int, nbytes: int, /) -> bool: ...
def cuda_unpin(device: int, address: int, /) -> None: ...
def cuda_wait(receipt: int, device: int, cuda_stream: int, /) -> None: ...
def cuda_encode(job: EncodeJob, stream: int, workspace: int, device: int, cuda_stream: int, /) -> None: ...
def cuda_measure(job: _Measurement, results: int, device: int, cuda_stream: int, /) -> None: ...
def cuda_decode(
    stream: int,
    values: int,
    count: int,
    magnitudes: bool,
    mapping: Mapping | None,
    device: int,
    cuda_stream: int,
    /,
) -> None: ...
