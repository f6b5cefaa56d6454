"""Pretrained weights, on real text."""

import pytest
import torch

import qtensor
from qtensor import QuantizedTensor
from tests.support import Watch, error

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.download

TEXT = [
    "A lighthouse stands on a rocky coast at dusk, and the waves throw spray over the path below it.",
    "The committee met on Tuesday to review the budget, but postponed its vote until the audit was complete.",
    "Heat the oven, fold the flour into the beaten eggs, and bake until the top springs back when pressed.",
    "Water expands as it freezes, which is why ice floats and why pipes burst during a hard winter.",
]


def tokens(name):
    return transformers.AutoTokenizer.from_pretrained(name)(" ".join(TEXT), return_tensors="pt")


@torch.no_grad()
def test_the_flan_t5_encoder_stays_close_and_survives_a_file(tmp_path):
    name = "google/flan-t5-base"
    model, inputs = transformers.T5EncoderModel.from_pretrained(name), tokens(name)
    expected = model(**inputs).last_hidden_state
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    assert (
        sum(layer.layout is not None for layer in qtensor.quantize_(model, include=linears).layers) == 12 * 7
    )
    got = model(**inputs).last_hidden_state
    assert error(got, expected) < 0.024

    qtensor.save(model, tmp_path / "t5.safetensors")
    with torch.device("meta"):
        fresh = transformers.T5EncoderModel(model.config).eval()
    qtensor.load_(fresh, tmp_path / "t5.safetensors")
    assert torch.equal(fresh(**inputs).last_hidden_state, got)


@torch.no_grad()
def test_gpt2_runs_int8_through_addmm():
    name = "openai-community/gpt2"
    model, inputs = transformers.AutoModelForCausalLM.from_pretrained(name), tokens(name)
    expected = model(**inputs, labels=inputs.input_ids).loss
    qtensor.quantize_(model)
    with qtensor.no_fallback(), Watch() as watch:
        loss = model(**inputs, labels=inputs.input_ids).loss
    assert watch.calls["qtensor.linear"] == 12 * 4
    assert abs(loss - expected) < 0.01 * expected


@pytest.mark.gpu
@torch.no_grad()
def test_a_sentence_encoder_on_the_kernels():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, inputs = transformers.AutoModel.from_pretrained(name).float().cuda(), tokens(name).to("cuda")
    expected = model(**inputs).last_hidden_state
    qtensor.quantize_(model.bfloat16())
    assert sum(isinstance(parameter, QuantizedTensor) for parameter in model.parameters()) == 36
    with qtensor.use_backend("triton"), qtensor.no_fallback():
        assert error(model(**inputs).last_hidden_state, expected) < 0.04
