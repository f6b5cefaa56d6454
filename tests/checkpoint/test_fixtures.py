"""Files that other libraries wrote, against the values that those libraries computed."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import qtensor
from tests.checkpoint.support import LINEARS, assert_same, on_meta
from tests.support import FIXTURES, error, needs_fixtures

pytestmark = needs_fixtures

# For each layer: the codes are kept (k) or requantized (r); upper case if the layer is weight-only.
FILES = {
    "comfy_int8_tensorwise": "kkkk",
    "comfy_int8_per_row": "kkkk",
    "comfy_convrot16": "kkkk",
    "comfy_convrot64": "kkkk",
    "comfy_convrot256": "kkkk",
    "comfy_int8_spellings": "kkkK",
    "comfy_fp8": "RRRR",
    "comfy_scaled_fp8_legacy": "RRRR",
    "comfy_convrot_w4a4": "kkkk",
    "comfy_w4a8": "kkkk",
    "comfy_mixed": "kRRk",
    "quanto_qint8": "KKKK",
    "quanto_qint8_wangp": "KKKK",
    "torchao_int8": "kkkk",
    "compressed_tensors_w8a8": "kkkk",
    "bnb_int8": "kkkk",
    "sdnq_int8": "KKKK",
    "sdnq_int8_hadamard": "kkkk",
    "sdnq_int8_grouped": "RRRR",
}
# These round their inputs another way: to 127.5 steps, in fp16, or to 4 bits.
OUTPUT_TOLERANCE = {"torchao_int8": 0.03, "compressed_tensors_w8a8": 0.03, "bnb_int8": 5e-3}
OUTPUT_TOLERANCE["comfy_convrot_w4a4"] = 0.15


def expected_values(name):
    return load_file(FIXTURES / f"{name.removesuffix('_wangp')}.expected.safetensors")


def test_every_fixture_is_listed():
    names = {path.stem for path in FIXTURES.glob("*.safetensors") if "expected" not in path.name}
    assert names - {"float", "lora_peft", "lora_kohya"} == FILES.keys()


@pytest.mark.parametrize("name", FILES)
def test_fixture_matches_its_expected_values(name):
    model, expected = on_meta(), expected_values(name)
    report = qtensor.load_(model, FIXTURES / f"{name}.safetensors")
    assert [row.name for row in report.layers] == LINEARS
    for row, code in zip(report.layers, FILES[name], strict=True):
        layer, kept = model.get_submodule(row.name), code in "kK"
        assert row.reason.startswith("codes kept" if kept else "requantized")
        assert layer.weight.qlayout.activations == ("float" if code.isupper() else "row")
        assert error(layer.weight.dequantize()[::7], expected[f"{row.name}.dequant_rows"]) < (
            1e-6 if kept else 0.01
        )
        tolerance = OUTPUT_TOLERANCE.get(name, 2e-3) if kept else 0.015  # one flipped input code is 7e-4
        assert error(layer(expected[f"{row.name}.input"]), expected[f"{row.name}.output"]) < tolerance
    assert error(model(expected["input"]), expected["output"]) < max(OUTPUT_TOLERANCE.get(name, 0), 0.015)


def test_float_file():
    model, expected = on_meta(), expected_values("float")
    qtensor.load_(model, FIXTURES / "float.safetensors")
    assert error(model(expected["input"]), expected["output"]) < 1e-6
    assert all(p.dtype == torch.float32 and p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("name", FILES)
def test_fixture_survives_saving(name, tmp_path):
    state = qtensor.load_state_dict(FIXTURES / f"{name}.safetensors")
    assert_same(qtensor.load_state_dict(qtensor.save(state, tmp_path / "again.safetensors")), state)


@pytest.mark.parametrize(
    ("name", "side"),
    [
        ("sdnq_int8_hadamard", "quantization_config.json"),
        ("compressed_tensors_w8a8", "config.json"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_model_folder_with_a_side_file_saved_on_windows(name, side, encoding, tmp_path):
    shutil.copyfile(FIXTURES / f"{name}.safetensors", tmp_path / "model.safetensors")
    (tmp_path / side).write_text((FIXTURES / f"{name}.{side}").read_text(), encoding, newline="\r\n")
    got, expected = (
        qtensor.load_state_dict(tmp_path),
        qtensor.load_state_dict(FIXTURES / f"{name}.safetensors"),
    )
    assert_same(got, expected)
    assert got.report == expected.report


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith("sdnq")])
def test_sdnq_without_its_side_file_is_refused(name, tmp_path):
    path = shutil.copyfile(FIXTURES / f"{name}.safetensors", tmp_path / "alone.safetensors")
    with pytest.raises(qtensor.CheckpointError, match=r"alone.safetensors.*fc\d.*quantization_config.json"):
        qtensor.load_(on_meta(), path)
