"""The weights after a few steps, against AdamW written out here and run on plain Transformers from the same start."""

import math

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference
from tests.support.ranks import metrics, ulysft
from tests.support.tiny import small_buckets, tiny_model, varied_examples, write_jsonl

pytestmark = pytest.mark.slow

# Adam hides a gradient's scale, and so clipping, unless eps is as large as the gradient's elements.
BETAS, EPS, DECAY, CLIP = (0.8, 0.9), 1e-3, 0.5, 0.25
PEAK, FLOOR = 0.01, 0.2
# Two steps of warm-up, and then a cosine over the remaining three, towards FLOOR x PEAK.
RATES = [PEAK / 2, PEAK, *(PEAK * (FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * n / 3)) / 2) for n in range(3))]


def adamw(folder, decay=DECAY, clip=CLIP, decays=lambda name: "norm" not in name and "bias" not in name):
    model = reference.load(folder)
    moments = {name: (0, 0) for name, _ in model.named_parameters()}
    for step, rate in enumerate(RATES, 1):
        gradients = reference.gradients(model, reference.answer_loss(model, varied_examples()))
        norm = math.sqrt(sum(float(one.square().sum()) for one in gradients.values()))
        for name, weight in model.named_parameters():
            gradient = gradients[name] * min(1, clip / norm)
            mean = BETAS[0] * moments[name][0] + (1 - BETAS[0]) * gradient
            square = BETAS[1] * moments[name][1] + (1 - BETAS[1]) * gradient**2
            moments[name] = mean, square
            update = mean / (1 - BETAS[0] ** step) / ((square / (1 - BETAS[1] ** step)).sqrt() + EPS)
            weight.data -= rate * (update + decay * decays(name) * weight.data)
    return model.state_dict()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"), "qwen2")  # it has biases


@pytest.mark.parametrize("zero", ["zero3_ulysses", "zero2"], ids=["cpu_adam", "torch"])
def test_updated_weights(tmp_path, model, zero):
    data = write_jsonl(tmp_path / "data.jsonl", varied_examples())
    given = [f"model.name={model}", f"data.train={data}", f"data.cache_dir={tmp_path}", f"output_dir={tmp_path}/run"]
    train = {"max_steps": len(RATES), "global_batch_size": 4, "lr": PEAK, "warmup_steps": 2, "min_lr_ratio": FLOOR}
    train |= {"adam_betas": list(BETAS), "adam_eps": EPS, "weight_decay": DECAY, "max_grad_norm": CLIP}
    given += [f"ds_config={small_buckets(tmp_path, zero)}", *(f"train.{key}={value}" for key, value in train.items())]
    ulysft(2, "train", *given, "train.sequence_parallel=2").expect(0)
    assert [line["lr"] for line in metrics(tmp_path / "run")] == pytest.approx(RATES)
    assert all(line["grad_norm"] > 2 * CLIP for line in metrics(tmp_path / "run"))

    found = load_file(tmp_path / "run/final/model.safetensors")
    torch.testing.assert_close(found, adamw(model), rtol=0, atol=2e-6)
    for other in ({"decay": 0}, {"clip": math.inf}, {"decays": lambda name: True}):
        assert max((found[name] - weight).abs().max() for name, weight in adamw(model, **other).items()) > 1e-3
