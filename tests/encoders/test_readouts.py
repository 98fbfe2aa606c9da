"""Reading an encoder after earlier blocks, against each library's own hidden states."""

import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from making import downloading, encoder_folder, pretrained, stained

from histograph import options
from histograph.encoders import quantisation
from histograph.encoders.depths import shared_passes
from histograph.encoders.encoder import find_encoder
from histograph.encoders.gradients import EncoderGradients
from histograph.encoders.networks import build_network
from histograph.encoders.openvino_runtime import convert
from histograph.encoders.runtime import open_runtime
from histograph.encoders.shortcuts import take_shortcuts
from histograph.errors import InputError, UsageError

SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}


def tiles(size):
    return torch.from_numpy(np.stack([stained(size, size, seed=seed) for seed in range(2)]))


def transformers_folder(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.LayerNorm):  # so that normalising twice, or not at all, shows
            module.weight.uniform_(0.5, 2), module.bias.normal_()
    model.save_pretrained(folder)
    processor = {"size": {"height": 32, "width": 32}, "image_mean": [0.4] * 3, "image_std": [0.3] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return model


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """Six blocks of width 64."""
    return str(encoder_folder(tmp_path_factory.mktemp("vit"), architecture="test_vit", size=160))


def test_dinov2_blocks_equal_the_hidden_states_of_transformers():
    network = build_network(pretrained("dinov2-small@8,4"))
    model = downloading(transformers.AutoModel.from_pretrained, "facebook/dinov2-small")
    with torch.no_grad():
        hidden = model(network.normalised(tiles(224)), output_hidden_states=True).hidden_states
        tokens = [model.layernorm(hidden[block]) for block in (4, 8)]
    expected = torch.cat([part for each in tokens for part in (each[:, 0], each[:, 1:].mean(dim=1))], dim=1)
    assert len(network.model.blocks) == 8
    assert torch.allclose(network(tiles(224)), expected, atol=2e-3)
    assert torch.allclose(take_shortcuts(network)(tiles(224)), expected, atol=2e-3)


@pytest.mark.parametrize(("name", "side"), [(options.ENCODER, 224), ("dinov2-small-fast", 168)])
def test_the_named_short_encoders_are_block_8_of_transformers_dinov2(name, side):
    network = take_shortcuts(build_network(pretrained(name)))
    model = downloading(transformers.AutoModel.from_pretrained, "facebook/dinov2-small")
    with torch.no_grad():
        tokens = model.layernorm(model(network.normalised(tiles(side)), output_hidden_states=True).hidden_states[8])
    assert tokens.shape[1] == 1 + (side // 14) ** 2
    assert torch.allclose(network(tiles(side)), torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1), atol=2e-3)


@pytest.mark.parametrize(("readout", "in_floating_point"), [("@2", 1 + 2), ("@2:class", 1 + 1 + 7)])
def test_int8_leaves_out_the_stem_attention_and_a_block_of_the_class_token_alone(vit, readout, in_floating_point):
    model = convert(take_shortcuts(build_network(find_encoder(vit + readout))), 160, "")
    assert len(quantisation._settings(model)["ignored_scope"].names) == in_floating_point


@pytest.mark.parametrize(
    ("config", "norm", "prefix"),
    [
        (transformers.ViTConfig(**SMALL), "layernorm", 1),
        (transformers.Dinov2WithRegistersConfig(**SMALL, num_register_tokens=4), "layernorm", 5),
        (transformers.CLIPVisionConfig(**SMALL), "post_layernorm", 1),
    ],
    ids=["vit", "registers", "clip"],
)
def test_transformers_models_leave_registers_out_of_the_mean_and_store_only_what_they_run(
    tmp_path, config, norm, prefix
):
    model = transformers_folder(tmp_path, config)
    network = build_network(find_encoder(f"{tmp_path}@1,2"))
    hidden = model(network.normalised(tiles(32)), output_hidden_states=True).hidden_states
    tokens = [getattr(model, norm)(hidden[block]) for block in (1, 2)]
    expected = torch.cat([part for each in tokens for part in (each[:, 0], each[:, prefix:].mean(dim=1))], dim=1)
    assert torch.allclose(network(tiles(32)), expected, atol=1e-4)

    safetensors.torch.save_file(network.weights(), short := tmp_path / "short.safetensors")
    assert torch.allclose(build_network(find_encoder(f"{tmp_path}@1,2", short))(tiles(32)), expected, atol=1e-4)
    with pytest.raises(InputError, match="missing"):
        build_network(find_encoder(f"{tmp_path}@3", short))


def test_a_transformers_resnet_is_read_by_stage(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4)
    model, encoder = transformers_folder(tmp_path, config), find_encoder(f"{tmp_path}@2")
    expected = model(build_network(encoder).normalised(tiles(32)), output_hidden_states=True).hidden_states[2]
    found = open_runtime(encoder, "openvino", "fp32").encode(tiles(32).numpy())
    assert found == pytest.approx(expected.mean(dim=(2, 3)).numpy(), abs=1e-3)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_convnext"])
def test_timm_stages_equal_its_feature_maps(tmp_path, architecture):
    network = build_network(find_encoder(f"{encoder_folder(tmp_path, architecture=architecture)}@2,3"))
    torch.manual_seed(0)
    maps = timm.create_model(architecture, features_only=True).eval()(network.normalised(tiles(64)))
    expected = torch.cat([each.mean(dim=(2, 3)) for each in maps[-3:-1]], dim=1)
    assert torch.allclose(network(tiles(64)), expected, atol=1e-4)


@pytest.mark.parametrize("readout", ["2,3", "3:class", "1,3:class", "2:mean"])
def test_the_compiled_encoder_and_its_gradient_follow_the_readout(vit, readout):
    encoder, pixels = find_encoder(f"{vit}@{readout}"), tiles(160).float().requires_grad_()
    expected = build_network(encoder)(pixels)
    found = open_runtime(encoder, "openvino", "fp32").encode(tiles(160).numpy())
    assert found == pytest.approx(expected.detach().numpy(), abs=1e-3)
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    gradient = EncoderGradients(encoder, 1, on_gpu=False).at_pixels(tiles(160).numpy(), direction.numpy())
    assert gradient == pytest.approx(torch.autograd.grad(expected, pixels, direction)[0].numpy(), abs=1e-6)


def test_a_readout_that_cannot_be_is_refused(vit, tiny):
    for written in ("0", "", "six", "2,", "2:max", "-1"):
        with pytest.raises(UsageError, match="@4,8,12"):
            find_encoder(f"{vit}@{written}")
    with pytest.raises(UsageError, match="1 to 6, not after 7"):
        build_network(find_encoder(f"{vit}@7"))
    with pytest.raises(UsageError, match="no class token"):
        build_network(find_encoder(f"{tiny}@2:class"))


def test_a_folder_with_an_at_sign_in_its_name_is_still_a_folder(tmp_path):
    folder = encoder_folder(tmp_path / "me@lab" / "run@2")
    assert find_encoder(str(folder)).entry.readout is None
    assert find_encoder(f"{folder}@3").entry.readout.blocks == (3,)


def test_one_pass_gives_the_features_of_every_depth(vit, tiny, tmp_path):
    convnext = str(encoder_folder(tmp_path, architecture="test_convnext"))  # it ends in a norm after its mean
    passes = shared_passes([find_encoder(name) for name in (vit, f"{vit}@2:mean", tiny, convnext)])
    names = [[depth.name for depth in each.depths] for each in passes]
    assert sorted(names[0]) == sorted([vit, *(f"{vit}@{each}" for each in (*range(1, 7), "2:mean", "2,4,6"))])
    assert [len(own) for own in names[1:]] == [5, 1, 5] and names[1][0] == tiny and names[2] == [convnext]
    for each in passes:
        pixels = tiles(each.encoder.entry.preprocessing.size_px)
        shared = build_network(each.encoder)(pixels)
        for depth in each.depths:
            assert torch.allclose(shared[:, depth.columns], build_network(find_encoder(depth.name))(pixels), atol=1e-4)
    work = {depth.name: depth.work for depth in passes[0].depths}
    assert work[vit] == work[f"{vit}@2,4,6"] == 1
    assert work[f"{vit}@4"] - work[f"{vit}@2"] == pytest.approx(work[f"{vit}@6"] - work[f"{vit}@4"]) != 0
