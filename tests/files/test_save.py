"""`comet.save` and `comet.load`, and `Compressed` in other containers."""

import copy
import io
import pickle
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import comet
from comet.files import reader, schema, writer
from tests.files.compare import assert_same
from tests.format.corpus import plain_tree


@pytest.fixture
def reloaded(tmp_path):
    def reload(data):
        comet.save(data, tmp_path / "a.cmz")
        return comet.load(str(tmp_path / "a.cmz"))

    return reload


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_kind_of_item(reloaded, device):
    packed = comet.compress(torch.randn(50, 60, device=device), abs_error=0.1)
    data = {"w": packed, "step": 7, **plain_tree()}
    assert_same(reloaded(data), data)
    assert_same(reloaded(packed), packed)
    assert_same(reloaded(torch.arange(4, device=device)), torch.arange(4))


KEYS = st.text(max_size=5) | st.integers(-(2**63), 2**63 - 1) | st.booleans()
TREES = st.recursive(
    st.none() | KEYS | st.integers() | st.floats() | st.binary(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=10,
)


@settings(max_examples=100)
@given(TREES)
def test_any_tree_of_plain_values(tree):
    writer.write(schema.Document(tree, {}), file := io.BytesIO())
    assert_same(reader.read(file).tree, tree)


def test_views_come_back_as_their_values(reloaded):
    x, z = torch.randn(2, 3, 4, 5), torch.randn(4, dtype=torch.complex64)
    dense = [x.contiguous(memory_format=torch.channels_last), x[0, 0].T, x[1, 1, 1, 1], x[:0]]
    loaded = reloaded(dense)
    assert_same(loaded, dense)
    assert [y.stride() for y in loaded[:2]] == [y.stride() for y in dense[:2]]
    views = [x[..., ::2], x[0, 0, 0, :1].expand(7), x[0, 0, ::4, 0], z, z.conj(), z.conj().imag, z.imag]
    assert_same(reloaded(views), views)
    assert_same(reloaded(torch.nn.Parameter(x)), x)
    assert reloaded(torch.tensor([0, 7], dtype=torch.uint8).view(torch.bool)).tolist() == [False, True]


def test_tied_weights_are_stored_once_and_stay_tied(reloaded, tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Linear(100, 100), torch.nn.Linear(100, 100), torch.nn.BatchNorm1d(100)
    )
    model[1].weight = model[0].weight
    state = reloaded(model.state_dict())
    assert_same(state, model.state_dict())
    assert state["0.weight"] is state["1.weight"]
    assert (tmp_path / "a.cmz").stat().st_size < 1.1 * model[0].weight.nbytes


def test_an_optimizer_resumes(reloaded):
    weight = torch.nn.Parameter(torch.randn(5))
    first, second = torch.optim.Adam([weight]), torch.optim.Adam([weight], lr=1)
    weight.grad = torch.randn(5)
    first.step()
    second.load_state_dict(reloaded(first.state_dict()))
    assert_same(second.state_dict(), first.state_dict())


def test_relatives_of_the_plain_types_become_those(reloaded):
    data = defaultdict(int, {np.int64(3): [np.float32(0.5), np.bool_(True), np.str_("a")]})
    assert_same(reloaded(data), {3: [0.5, True, "a"]})


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def cycle():
    data = []
    data.append(data)
    return data


def test_data_at_the_limits(reloaded):
    data = {"k" * 1000: {"é" * 12: -(2 ** (8 * 1024 - 1))}, "deep": nested(63), "dims": torch.ones([1] * 64)}
    assert_same(reloaded(data), data)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: {"a": [range(2)]}, TypeError, "'a.0' is of type range"),
        (lambda: torch.nn.ReLU(), TypeError, "ReLU"),
        (lambda: [torch.qint8], TypeError, "dtype"),
        (lambda: np.longdouble(1), TypeError, "longdouble"),
        (lambda: {(1, 2j): 0}, TypeError, "key of type tuple"),
        (lambda: {"a": {frozenset()}}, TypeError, "'a' has a key of type frozenset"),
        (lambda: {number / 2 for number in range(2**14 + 1)}, ValueError, "more than 16384 keys"),
        (lambda: {2**63: 0}, ValueError, "64 bits"),
        (lambda: 2 ** (8 * 1024 - 1), ValueError, "1024 bytes"),
        (lambda: {"k" * 1000: OrderedDict({"é" * 13: 0})}, ValueError, "name.*1024 bytes"),
        (lambda: nested(65), ValueError, "limit of 64"),
        (cycle, ValueError, "contains itself"),
        (lambda: {"w": torch.eye(2).to_sparse()}, TypeError, "'w' is a sparse"),
        (lambda: torch.empty(2, device="meta"), ValueError, "meta"),
        (lambda: torch.empty(2, dtype=torch.bits8), TypeError, "bits8"),
        (lambda: torch.ones([1] * 65), ValueError, "limit is 64"),
        (lambda: np.array([None]), TypeError, "object"),
        (lambda: np.zeros(2, "i4,f4"), TypeError, "cannot be stored"),
        (lambda: np.ma.array([1.0]), TypeError, "masked"),
    ],
)
def test_what_cannot_be_stored_is_named_and_the_old_file_stays(tmp_path, make, error, cause):
    path = tmp_path / "a.cmz"
    comet.save("old", path)
    with pytest.raises(error, match=cause):
        comet.save(make(), path)
    assert comet.load(path) == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("limit", "most"), [("MAX_ITEMS", 9), ("MAX_TENSORS", 2)])
def test_the_writer_and_the_reader_count_alike(tmp_path, monkeypatch, limit, most):
    x = torch.ones(2)
    data = OrderedDict(a=[x, x], b=None)
    monkeypatch.setattr(schema, limit, most)
    comet.save(data, tmp_path / "a.cmz")
    assert_same(comet.load(tmp_path / "a.cmz"), data)
    monkeypatch.setattr(schema, limit, most - 1)
    with pytest.raises(ValueError, match="limit"):
        comet.save(data, tmp_path / "b.cmz")
    with pytest.raises(comet.CorruptDataError, match="limit"):
        comet.load(tmp_path / "a.cmz")


def test_wrong_paths(tmp_path):
    with pytest.raises(TypeError, match=r"save\(data, path\)"):
        comet.save("a.cmz", {"step": 7})
    with pytest.raises(FileNotFoundError, match="directory does not exist"):
        comet.save(1, tmp_path / "missing" / "a.cmz")
    with pytest.raises(IsADirectoryError):
        comet.save(1, tmp_path)
    with pytest.raises(FileNotFoundError):
        comet.load(tmp_path / "a.cmz")


@pytest.fixture
def packed():
    return comet.compress(torch.randn(300, 200).T, abs_error=0.01, rounding="unbiased")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_pickle(packed, protocol):
    assert_same(pickle.loads(pickle.dumps(packed, protocol)), packed)


def test_deepcopy_and_repr(packed):
    twin = copy.deepcopy({"w": packed})["w"]
    assert twin is not packed
    assert_same(twin, packed)
    assert repr(twin).startswith("Compressed(shape=(200, 300), dtype=torch.float32, device='cpu', nbytes=")


@pytest.mark.parametrize("options", [{}, {"mmap": True}, {"weights_only": False}])
def test_torch_save_keeps_it_small_and_checked(packed, tmp_path, options):
    path = tmp_path / "a.pt"
    torch.save({"w": packed}, path)
    assert path.stat().st_size < packed.nbytes + 2000
    assert_same(torch.load(path, **options), {"w": packed})
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(comet.CorruptDataError):
        torch.load(path, **options)
