"""Torch's weights-only unpickler still takes our storages, and still refuses code."""

import io
import pickle
import zipfile

import pytest
import torch

from shardinit._torch.pickles import unpickle_weights_only


def test_tensors_come_back_on_the_storages_that_were_announced():
    base = torch.zeros(3, 4, dtype=torch.bfloat16)
    torch.save([base, base[1:].t()], file := io.BytesIO())
    storages = {}
    with zipfile.ZipFile(file) as archive, archive.open("archive/data.pkl") as stream:
        whole, part = unpickle_weights_only(stream, storages.__setitem__)
    assert list(storages) == ["0"]
    assert whole.untyped_storage() is part.untyped_storage() is storages["0"]
    assert (part.is_meta, part.dtype) == (True, torch.bfloat16)
    assert (part.storage_offset(), part.stride()) == (4, (1, 4))


def test_a_function_is_refused_by_name():
    with pytest.raises(pickle.UnpicklingError, match=r"GLOBAL \S*print"):
        unpickle_weights_only(io.BytesIO(pickle.dumps(print, protocol=2)), print)
