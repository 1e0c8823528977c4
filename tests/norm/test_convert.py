"""Converting timm's and torchvision's models."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from cbn_mmdet import CBN, convert_to_bn, convert_to_cbn
from cbn_mmdet.norm import named_cbn_layers


@pytest.fixture
def timm():
    return pytest.importorskip('timm')


def randomize_norms(model):
    for layer in model.modules():
        if hasattr(layer, 'running_var'):
            for tensor in (layer.weight, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (layer.bias, layer.running_mean):
                nn.init.normal_(tensor, std=0.2)
    return model


def create_images(count=2, size=32):
    return torch.randn(count, 3, size, size)


def build_fused_block(timm, act_layer):
    return randomize_norms(nn.Sequential(nn.Conv2d(3, 4, 3), timm.layers.BatchNormAct2d(4, act_layer=act_layer)))


# After a sum or a concatenation, a pre-activation network's norms have no convolution.
PRE_ACTIVATION = pytest.mark.filterwarnings('ignore:The CBN layer')


@pytest.mark.parametrize(
    'name',
    [
        'test_resnet',
        'test_efficientnet',
        'tf_mobilenetv3_small_minimal_100',
        'regnety_002',
        pytest.param('densenet121', marks=[PRE_ACTIVATION, pytest.mark.slow]),
    ],
)
def test_timm_models_convert_both_ways(name, timm):
    original = randomize_norms(timm.create_model(name, num_classes=3)).eval()
    model, x = convert_to_cbn(copy.deepcopy(original)), create_images()
    assert [key for key, _ in named_cbn_layers(model)] == [
        key for key, module in original.named_modules() if isinstance(module, nn.BatchNorm2d)
    ]
    assert list(model.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model(x).equal(original(x))

    for _ in range(2):  # a layer that found no convolution would warn, which fails the test
        model.train()(create_images()).square().sum().backward()
    original.load_state_dict(model.state_dict())
    convert_to_bn(model.eval())
    assert repr(model) == repr(original) and model(x).equal(original(x))
    assert b'cbn_mmdet' not in pickle.dumps(model)


@pytest.mark.parametrize('act_layer', [nn.ReLU, nn.SiLU, nn.PReLU])
def test_fused_layer_equals_timms_on_the_concatenated_batches(act_layer, timm):
    reference = build_fused_block(timm, act_layer).double()
    model = pickle.loads(pickle.dumps(convert_to_cbn(copy.deepcopy(reference), window=3)))
    all_images, direction = create_images(6, 8).double(), torch.randn(2, 4, 6, 6).double()
    for batch in all_images.split(2):
        model.zero_grad()
        output = model(batch)
        output.backward(direction)
    expected = reference(all_images)[-2:]
    expected.backward(direction)
    torch.testing.assert_close(
        [output, *(parameter.grad for parameter in model.parameters())],
        [expected, *(parameter.grad for parameter in reference.parameters())],
        atol=1e-9,
        rtol=0,
    )


def test_fused_layers_dropout_is_kept(timm):
    layer = timm.layers.BatchNormAct2d(4, act_layer=nn.Sigmoid, drop_layer=lambda: nn.Dropout(1.0))
    assert convert_to_cbn(nn.Sequential(nn.Conv2d(3, 4, 1), layer))(create_images()).unique().tolist() == [0.5]


def test_tracing_freezing_and_thawing_apply_the_activation_once(timm):
    model, x = build_fused_block(timm, nn.SiLU).eval(), create_images()
    expected = model(x)
    torch.testing.assert_close(torch.fx.symbolic_trace(convert_to_cbn(model))(x), expected)
    timm.utils.freeze(model, ['1'])
    assert not any(named_cbn_layers(model))
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(convert_to_cbn(model.eval(), thaw=True)(x), expected)


def test_conversion_preserves_hooks_and_their_handles():
    model, seen = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)), []
    handle = model[1].register_forward_hook(lambda layer, *_: seen.append(type(layer)))
    convert_to_cbn(model)(create_images())
    convert_to_bn(model)(create_images())
    handle.remove()
    model(create_images())
    assert seen == [CBN, nn.BatchNorm2d]


def test_detection_backbone_thaws_on_request_and_learns():
    model = randomize_norms(resnet_fpn_backbone(backbone_name='resnet18', weights=None)).eval()
    x, frozen_state = create_images(), copy.deepcopy(model.state_dict())
    expected = model(x)
    with pytest.raises(ValueError, match='thaw=True'):
        convert_to_cbn(model)
    with pytest.warns(UserWarning, match=r'after a frozen convolution .*: body\.bn1, body\.layer1\.0\.bn1,'):
        convert_to_cbn(model, thaw=True)
    torch.testing.assert_close(model(x), expected, atol=1e-4, rtol=1e-4)

    for _ in range(2):
        sum(level.square().mean() for level in model.train()(create_images()).values()).backward()
    layers = dict(named_cbn_layers(model))
    assert len(layers) == 15 and not any(parameter.requires_grad for parameter in model.body.layer1.parameters())
    for name, layer in layers.items():
        assert layer.weight.grad.any() and not layer.running_mean.equal(frozen_state[f'{name}.running_mean'])
    model.load_state_dict(frozen_state)
    torch.testing.assert_close(model.eval()(x), expected, atol=1e-4, rtol=1e-4)


def test_frozen_layer_with_no_eps_keeps_its_output_and_survives_a_dead_channel():
    model, x = randomize_norms(nn.Sequential(nn.Conv2d(3, 4, 1), FrozenBatchNorm2d(4, eps=0.0))).eval(), create_images()
    model[1].running_var[0], model[1].weight[0] = 1e-12, 1e-6
    nn.init.zeros_(model[0].weight[0])
    expected = model(x)
    torch.testing.assert_close(convert_to_cbn(model, thaw=True)(x), expected)
    assert model.train()(x).isfinite().all()


@pytest.mark.parametrize('name', ['test_resnet', 'test_efficientnet'])
def test_timms_unfreeze_restores_cbn_with_its_options(name, timm):
    model, x = convert_to_cbn(randomize_norms(timm.create_model(name)), window=5).eval(), create_images()
    names, expected = [name for name, _ in named_cbn_layers(model)], model(x)
    timm.utils.freeze(model)
    assert not any(named_cbn_layers(model))
    model = copy.deepcopy(model)
    plain = convert_to_bn(copy.deepcopy(model))
    timm.utils.unfreeze(model), timm.utils.unfreeze(plain)
    torch.testing.assert_close(model.eval()(x), expected)
    for _ in range(2):
        model.train()(create_images()).square().sum().backward()
    layers = {name: (layer.window, layer.pooled_iterations) for name, layer in named_cbn_layers(model)}
    assert layers == dict.fromkeys(names, (5, 2)) and not any(named_cbn_layers(plain))


class OtherFrozenNorm(nn.Module):
    """A frozen BatchNorm as other libraries write it, with a constant eps."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        for name in ('weight', 'bias', 'running_mean', 'running_var'):
            self.register_buffer(name, torch.ones(4))

    def forward(self, x):
        return self.activation(nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias))


def test_thaw_takes_any_frozen_layer_that_computes_batchnorm():
    norms = OtherFrozenNorm(torch.clone), OtherFrozenNorm(torch.relu)
    model, x = (
        randomize_norms(nn.Sequential(nn.Conv2d(3, 4, 1), norms[0], nn.Conv2d(4, 4, 1), norms[1])).eval(),
        create_images(),
    )
    expected = model(x)
    with pytest.warns(UserWarning, match="OtherFrozenNorm, whose output is not BatchNorm's: 3$"):
        convert_to_cbn(model, thaw=True)
    assert type(model[1]) is CBN and model[3] is norms[1]
    torch.testing.assert_close(model(x), expected)


def test_syncbn_is_converted_after_a_2d_convolution_only(timm):
    model = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 1),
            nn.SyncBatchNorm(4),
            nn.Conv2d(4, 4, 1),
            timm.layers.SyncBatchNormAct(4),
            nn.GroupNorm(2, 4),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 4), nn.SyncBatchNorm(4)),
    )
    model[3].act, x = nn.Tanh(), create_images()
    expected = randomize_norms(model).eval()(x)
    with pytest.warns(UserWarning, match='GroupNorm, .*: 4\n  SyncBatchNorm, after a Linear: 8$'):
        convert_to_cbn(model)
    assert [name for name, _ in named_cbn_layers(model)] == ['1', '3']
    torch.testing.assert_close(model(x), expected)
