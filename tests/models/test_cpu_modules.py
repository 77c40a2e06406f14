"""The modules that train faster on a CPU must match their PyTorch base classes."""

from functools import partial

import pytest
import torch
from torch import nn

from gestures.models.cpu_modules import Dropout, MultiheadAttention, PointwiseConv2d
from gestures.models.gru import GRU
from gestures.training.trainer import StageLoss
from tests.support import GENERATORS, build_generator, make_random_batch, make_vocabulary


def build_with_same_weights(build_module, build_reference):
    """Check that one seed gives both modules the same state dict, and return them."""
    modules = []
    for constructor in (build_module, build_reference):
        torch.manual_seed(0)
        modules.append(constructor())
    torch.testing.assert_close(*(module.state_dict() for module in modules), atol=0, rtol=0)
    return modules


@pytest.mark.parametrize(("layer_count", "bidirectional"), [(1, False), (2, True)])
def test_gru_matches_pytorch_values_and_gradients(layer_count, bidirectional):
    gru, reference = build_with_same_weights(
        partial(GRU, 5, 4, layer_count, bidirectional),
        partial(nn.GRU, 5, 4, layer_count, batch_first=True, bidirectional=bidirectional),
    )
    inputs = torch.randn(3, 6, 5).double().requires_grad_()
    initial_states = torch.randn(layer_count * (1 + bidirectional), 3, 4).double().requires_grad_()

    def run_two_chunks(module, **options):
        first_outputs, states = module.double()(inputs, initial_states, **options)
        outputs, states = module(inputs, states, **options)
        loss = (first_outputs + outputs).sin().sum() + states.cos().sum()
        gradients = torch.autograd.grad(loss, [inputs, initial_states, *module.parameters()])
        return outputs, states, gradients

    expected = run_two_chunks(reference)
    torch.testing.assert_close(run_two_chunks(gru), expected)
    torch.testing.assert_close(run_two_chunks(gru, weight_cache={}), expected)
    torch.testing.assert_close(gru(inputs), reference(inputs))
    torch.testing.assert_close(run_two_chunks(gru.eval()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("add_bias_kv", [False, True])
def test_attention_matches_pytorch(is_training, add_bias_kv):
    modules = build_with_same_weights(
        partial(MultiheadAttention, 8, 2, 0.0, add_bias_kv),
        partial(nn.MultiheadAttention, 8, 2, add_bias_kv=add_bias_kv, batch_first=True),
    )
    query, memory, mask = torch.randn(3, 4, 8), torch.randn(3, 5, 8), torch.eye(4, 5).bool()
    for inputs, options in [
        ((query, query, query), {"need_weights": False}),
        ((query, memory, memory), {"need_weights": False}),
        ((query, memory, memory), {"need_weights": False, "attn_mask": mask}),
        ((query, memory, -memory), {"need_weights": False}),
        ((query, memory, memory), {}),
    ]:
        with torch.autocast("cpu", enabled=is_training):
            actual, expected = (module.train(is_training)(*inputs, **options) for module in modules)
        torch.testing.assert_close(actual, expected, atol=0.02 if is_training else 1e-6, rtol=0)


@pytest.mark.parametrize("bias", [False, True])
def test_pointwise_convolution_matches_pytorch(bias):
    convolution, reference = build_with_same_weights(
        partial(PointwiseConv2d, 3, 5, bias), partial(nn.Conv2d, 3, 5, 1, bias=bias)
    )
    inputs = torch.randn(2, 3, 4, 6)
    with torch.autocast("cpu"):
        torch.testing.assert_close(convolution(inputs), reference(inputs), atol=0.02, rtol=0)
    assert convolution.eval()(inputs).equal(reference(inputs))


@pytest.mark.parametrize("name", GENERATORS)
@pytest.mark.parametrize(("use_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_training_mode_gradient_matches_eval_mode_in_float32(name, use_bfloat16, tolerance):
    generator = build_generator(name).eval()
    stage = generator.stages()[-1]
    batch = generator.standardize(make_random_batch(generator, stage), make_vocabulary(generator))

    def compute_gradient(loss):
        torch.manual_seed(0)
        gradients = torch.autograd.grad(loss(batch)["loss"], [*loss.parameters()])
        assert not any("forward" in vars(module) for module in loss.modules())
        return torch.cat([gradient.flatten() for gradient in gradients])

    expected = compute_gradient(StageLoss(generator, stage))
    # The generator itself stays in eval mode, which keeps augmentation off.
    actual = compute_gradient(StageLoss(generator, stage, use_bfloat16).train())
    assert (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_masks_are_independent_and_preserve_the_mean(probability):
    torch.manual_seed(0)
    dropout, ones = Dropout(probability), torch.ones(50_001, 4)
    outputs = dropout(ones)
    assert (outputs == 0).float().mean(0).tolist() == pytest.approx([probability] * 4, abs=0.01)
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - probability)], rel=1e-4)
    assert (outputs.T.corrcoef() - torch.eye(4)).abs().max() < 0.02
    assert not Dropout(1)(ones[:3, :3]).any() and dropout.eval()(ones) is ones
