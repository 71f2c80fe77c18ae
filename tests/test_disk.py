import pickle
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from orthotrain import LazyTensors, save_tensors
from orthotrain.system import disk
from orthotrain.system.lazy_tensors import copy_rows


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_library_reads_what_is_saved(tmp_path, device):
    large = torch.randn(1500, 1500, device=device, requires_grad=True)
    tensors = {"large": large, "the same": large, "strided": large[:7, :5].T, "é": large[3, 4]}
    tensors |= {"none": large[:0], "one": large[2:3, 9], "repeated": large[0, :1].expand(3)}
    for dtype in torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.float64:
        tensors[str(dtype)] = (9 * large[5, :3]).to(dtype)
    checksum = save_tensors(tensors, path := tmp_path / "a", {"format": "pt"})
    assert checksum == zlib.crc32(path.read_bytes()) == disk.file_checksum(path)
    assert safe_open(path, "pt").metadata() == {"format": "pt"}

    save_tensors(load_file(path), path)  # over the file that they are maps of
    loaded = load_file(path)
    assert loaded.keys() == tensors.keys()
    for name, x in tensors.items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (x.dtype, x.tolist())


def test_lazy_tensors_are_read_once_each_and_one_at_a_time(tmp_path):
    made, most = [], []

    def compute(number):
        most.append(sum(not x.expired() for x in made))
        made.append(StorageWeakRef((x := torch.full((3, 2), number)).untyped_storage()))
        return [x]

    readers = {str(number): partial(compute, number) for number in range(9)}
    descriptions = dict.fromkeys(readers, (torch.Size([3, 2]), torch.int64))
    save_tensors(LazyTensors(readers, descriptions), path := tmp_path / "a")
    assert len(made) == 9
    assert max(most) <= 2  # the last, and the one before if the writer still has it
    assert {k: int(x.sum()) for k, x in load_file(path).items()} == {k: 6 * int(k) for k in readers}


def test_a_file_is_replaced_only_by_a_whole_one(tmp_path):
    save_tensors({"a": torch.ones(2), "b": torch.zeros(2)}, path := tmp_path / "a")
    before = path.read_bytes()
    save_tensors(lazy := LazyTensors.in_files([path, path]), path)
    assert load_file(path)["a"].tolist() == [1] * 4

    path.write_bytes(before)
    with pytest.raises(ValueError, match=r"b is .* but described as"):
        save_tensors(LazyTensors(lazy.readers, {"b": (torch.Size([4]), torch.int32)}), path)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [before]


def test_changing_a_tensor_from_a_file_changes_no_later_read(tmp_path):
    save_tensors({"a": torch.ones(2)}, tmp_path / "a")
    lazy = LazyTensors.in_files([tmp_path / "a"])
    lazy["a"].zero_()
    assert lazy["a"].tolist() == [1, 1]
    assert pickle.loads(pickle.dumps(lazy))["a"].tolist() == [1, 1]


def test_threads_that_read_one_tensor_at_once_share_no_memory(tmp_path, monkeypatch):
    def slow_to_read(*args, **options):
        file = safe_open(*args, **options)
        return SimpleNamespace(get_tensor=lambda name: time.sleep(0.05) or file.get_tensor(name))

    save_tensors({"a": torch.ones(2), "b": torch.ones(2)}, tmp_path / "a")
    lazy = LazyTensors.in_files([tmp_path / "a"])
    monkeypatch.setattr("orthotrain.system.lazy_tensors.safe_open", slow_to_read)
    lazy["b"]  # which opens a map for both to find
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lazy.get, "aa")
    first.zero_()
    assert second.tolist() == [1, 1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rows_of_several_files_reach_their_device(tmp_path, device):
    x = torch.randn(42, 9).bfloat16()
    save_tensors({"x": x}, path := tmp_path / "a")
    target = torch.empty(43, 9, device=device)
    copy_rows(target, LazyTensors.in_files([path, path]).readers["x"](), first=5)
    assert torch.equal(target.cpu(), torch.cat([x[5:], x[:6]]).float())


@given(content=st.binary(max_size=300), piece=st.integers(1, 100))
def test_a_checksum_in_pieces_is_that_of_the_whole(tmp_path_factory, content, piece):
    (path := tmp_path_factory.getbasetemp() / "summed").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "PIECE", piece)
        assert disk.file_checksum(path) == zlib.crc32(content)
