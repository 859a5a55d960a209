import pytest

from tests.mixers import contracts
from ulysft.mixers.attention import flash_kernels, torch_kernels


@pytest.fixture
def by_contract(monkeypatch):
    """Every GPU kernel is replaced by the statement of its contract."""
    libraries = {
        "flash_attn.flash_attn_interface": contracts.FLASH_ATTN,
        "flash_attn_interface": contracts.FLASH_ATTN_3,
        "flash_attn.cute.interface": contracts.FLASH_ATTN_4,
        "kernels": contracts.HUB,
    }
    monkeypatch.setattr(flash_kernels, "import_module", libraries.__getitem__)
    monkeypatch.setattr(torch_kernels, "aten", aten := contracts.Aten())
    return aten
