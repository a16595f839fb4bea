"""Adapters on experts, against peft's merged copy."""

import peft
import pytest
import tiny
import torch
from parity import assert_samples_as_stock, assert_trains_as_stock

from ponder.engine import Engine
from ponder.models import adapters, experts, memory
from ponder.models.chat import ChatFormat
from ponder.models.policy import Policy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BOTH = ["gate_up_proj", "down_proj"]


def model(name="experts", targets=BOTH, rank=3, **changes):
    base = tiny.model(name, **changes)
    config = peft.LoraConfig(r=rank, lora_alpha=5, target_modules=[], target_parameters=targets, task_type="CAUSAL_LM")
    for bias in (weight for each, weight in base.named_parameters() if each.endswith("proj_bias")):
        bias.data.normal_()
    return tiny.adapted(peft.get_peft_model(base, config))


def policy(adapted):
    return Policy(adapted, ChatFormat(tiny.tokenizer(), eos=range(6, 26)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.adapted(adapters.add(tiny.model("experts"), 4, 0)),
        lambda: model("sliding-experts", rank=8, num_experts=64),  # of which some get no token
        lambda: model(targets=BOTH[:1]),
        lambda: model(targets=BOTH[1:], moe_intermediate_size=32),
        lambda: model("sinks", intermediate_size=32),  # with biases, transposed weights and a gate of its own
    ],
    ids=["lora", "idle experts", "first weight", "second weight", "gpt-oss"],
)
@pytest.mark.parametrize("recompute", ["none", "layers"])
def test_sampling_and_training_are_pefts(make, recompute, caplog):
    ours = policy(make().to(DEVICE))
    assert ours.core.model.layers[1].mlp.experts.forward.func is experts._forward
    assert_samples_as_stock(Engine(ours), make())
    assert_trains_as_stock(ours, make(), recompute=recompute)
    assert "unfused" not in caplog.text


def test_no_copy_of_the_experts_is_kept():
    ours = policy(model(rank=8, num_experts=16, hidden_size=256, moe_intermediate_size=256))
    layer = ours.core.model.layers[0].mlp.experts.get_base_layer()
    assert memory.kept_by(lambda: ours.states([[7] * 4])) < layer.down_proj.nbytes / 2


def test_in_bfloat16_an_adapter_below_the_weights_resolution_still_counts():
    adapted = model(rank=8).bfloat16().to(DEVICE)
    wrapper = adapted.get_base_model().model.layers[0].mlp.experts
    # The inner units are all alike and cancel in pairs, so that only the adapter is left.
    with torch.no_grad():
        for name, weight in wrapper.named_parameters():
            weight.fill_(2**-10 if "lora_B" in name else 0.25)
        wrapper.get_base_layer().down_proj[..., ::2] *= -1
        wrapper.lora_A.default.weight.fill_(2**-10)
    x, chosen = torch.ones(1, 32, dtype=torch.bfloat16, device=DEVICE), torch.tensor([[0, 1]], device=DEVICE)
    got = experts.adapted(adapted)[wrapper](x, chosen, x[:, :2])
    assert not wrapper(x, chosen, x[:, :2]).any()
    want = wrapper.cpu().float()(x.cpu().float(), chosen.cpu(), torch.ones(1, 2))
    torch.testing.assert_close(got.cpu().float(), want, rtol=0.03, atol=0)
