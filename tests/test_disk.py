import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from orthotrain import save_tensors
from orthotrain.system import disk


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


@given(content=st.binary(max_size=300), piece=st.integers(1, 100))
def test_a_checksum_in_pieces_is_that_of_the_whole(tmp_path_factory, content, piece):
    (path := tmp_path_factory.getbasetemp() / "summed").write_bytes(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk, "PIECE", piece)
        assert disk.file_checksum(path) == zlib.crc32(content)
