"""AMD's kernel interface, as a simulated folder, and the vendors' variables."""

import pytest

from hetsched.opencl import cards
from hetsched.opencl.cards import Card
from hetsched.opencl.visibility import showing, visible

NVIDIA = [Card("nvidia", f"GPU-{n}abc", n) for n in range(3)]
AMD = [Card("amd", f"GPU-{n:016x}", n) for n in range(3)]


def test_amds_cards_are_those_that_may_be_opened_and_their_processes_are_known(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(cards, "KFD", tmp_path)
    monkeypatch.setattr(cards, "RENDER_NODES", tmp_path)
    for node, id, minor, unique in [
        (0, 0, 0, 0),
        (1, 11, 128, 0),
        (2, 22, 129, 255),
        (10, 33, 130, 0),
    ]:
        (bank := tmp_path / f"topology/nodes/{node}/mem_banks/0").mkdir(parents=True)
        (bank / "properties").write_text(f"heap_type {bool(id):d}\nsize_in_bytes 1000\n")
        (bank.parents[1] / "gpu_id").write_text(f"{id}\n")
        (bank.parents[1] / "properties").write_text(
            f"simd_count {id}\nlocation_id {node << 8}\ndomain 0\ndrm_render_minor {minor}\n"
            f"unique_id {unique}\ngfx_target_version 90010\n"
        )
    for minor in (129, 130):
        (tmp_path / f"renderD{minor}").touch()
    first, second = cards._amd_cards()
    assert first[:7] == ("amd", "GPU-00000000000000ff", 0, "0000:02:00", "", "AMD gfx90a", 1000)
    assert second[1:4] == ("1", 1, "0000:0a:00")
    (process := tmp_path / "proc/77").mkdir(parents=True)
    (process / "vram_22").write_text("4096\n")
    (process / "vram_33").write_text("0\n")
    assert (cards.at_work(first), cards.at_work(second)) == ({77: 4096}, {})


@pytest.mark.parametrize(
    ("present", "variables", "expected"),
    [
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "2, GPU-0a"}, [2, 0]),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": "0,-1,1"}, [0]),
        (NVIDIA, {"CUDA_VISIBLE_DEVICES": ""}, []),
        (AMD, {"CUDA_VISIBLE_DEVICES": "1"}, [1]),
        (AMD, {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "2"}, [2]),
        (AMD, {"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "0"}, [2]),
    ],
)
def test_variables_are_read_as_the_vendors_do(present, variables, expected):
    assert [card.number for card in visible(present, variables)] == expected


@pytest.mark.parametrize("has_nvidia", [True, False])
@pytest.mark.parametrize("granted", [[], AMD[1:], AMD[:1], NVIDIA[1:2], [Card("intel", "1", 1)]])
def test_a_job_sees_exactly_its_cards_whatever_it_inherited(granted, has_nvidia):
    present = [*NVIDIA * has_nvidia, *AMD, Card("intel", "0", 0), Card("intel", "1", 1)]
    inherited = dict.fromkeys(
        ["HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"], "2"
    )
    changed = inherited | showing(granted, {card.vendor for card in present})
    environment = {name: value for name, value in changed.items() if value is not None}
    assert visible(present, environment) == [card for card in granted if card in present]
