import pytest

from healthguard.model.identifiers import gpu_uuid


@pytest.mark.parametrize("text", ["GPU-0", "GPU-00", "GPU-0-0", "GPU-0_0", "GPU-0-1", "GPU-n1-0"])
def test_a_numbered_gpu_keeps_its_uuid(text):
    assert gpu_uuid(text) == text


@pytest.mark.parametrize("text", ["GPU-", "GPU--", "GPU-[N/A]", "GPU-00000000-0000-0000-0000-000000000000", "0", "N/A"])
def test_a_placeholder_is_no_uuid(text):
    assert gpu_uuid(text) is None
