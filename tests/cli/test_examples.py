from tests.data.support import ulysft
from ulysft.shipped import shipped


def test_the_copies_are_whole_and_overwrite_nothing(tmp_path):
    for _ in range(2):
        copied = ulysft("examples", tmp_path)
        assert copied.status == 0 and "ulysft train --config examples/quickstart.yaml" in copied.err
    for name in (
        "examples/quickstart.yaml",
        "examples/recipes/llama-8b-1m.yaml",
        "launchers/train.py",
        "ds_configs/zero2.json",
    ):
        assert (tmp_path / name).read_bytes() == shipped(name).read_bytes()
    (edited := tmp_path / "examples/demo.yaml").write_text("mine")
    ended = ulysft("examples", tmp_path)
    assert ended.status == 2 and str(edited) in ended.err and edited.read_text() == "mine"
