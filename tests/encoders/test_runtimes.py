import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from making import PINK, PURPLE, cosines, encoder_folder, pretrained, slide_file, stained

from histograph.encoders.encoder import find_encoder
from histograph.encoders.equalising import equalise_channels
from histograph.encoders.networks import build_network
from histograph.encoders.openvino_import import openvino
from histograph.encoders.runtime import offered_precisions, open_runtime
from histograph.slides.synthetic import draw_biopsy
from histograph.storage import cache_folder

TILES = np.stack([stained(256, 256, colour, seed) for seed, colour in enumerate((PINK, PURPLE, PINK))])


@pytest.mark.parametrize(
    ("runtime", "precision", "least"),
    [("openvino", "fp32", 0.999), ("openvino", "bf16", 0.995), ("cuda", "bf16", 0.995), ("cuda", "fp32", 0.999)],
)
def test_fast_runtimes_agree_with_the_reference(runtime, precision, least):
    if (runtime == "cuda" and not torch.cuda.is_available()) or precision not in offered_precisions(runtime):
        pytest.skip(f"this machine has no {runtime} {precision}")
    encoder, biopsy = pretrained("dinov2-small"), draw_biopsy(1, 0)
    tiles = np.stack([biopsy[512:768, x : x + 256] for x in (600, 1400, 2200)])
    expected = open_runtime(encoder, "reference", "fp32").encode(tiles)
    assert cosines(open_runtime(encoder, runtime, precision).encode(tiles), expected).min() > least


def test_the_cache_follows_the_weights_and_survives_damage(tmp_path):
    encoder = find_encoder(str(encoder_folder(tmp_path, seed=1)))
    before = set(cache_folder().glob("*.blob"))
    first = open_runtime(encoder, "openvino", "fp32").encode(TILES)
    (blob,) = set(cache_folder().glob("*.blob")) - before
    assert np.array_equal(open_runtime(encoder, "openvino", "fp32").encode(TILES), first)
    blob.write_bytes(blob.read_bytes()[: blob.stat().st_size // 2])
    assert np.array_equal(open_runtime(encoder, "openvino", "fp32").encode(TILES), first)
    changed = find_encoder(str(encoder_folder(tmp_path, seed=2)))
    assert not np.allclose(open_runtime(changed, "openvino", "fp32").encode(TILES), first)


def test_openvino_is_first_used_by_one_thread_alone(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HISTOGRAPH_CACHE", str(tmp_path))  # or it may be loaded already
    callers, start = [], openvino.InferRequest.start_async
    monkeypatch.setattr(
        openvino.InferRequest, "start_async", lambda *a: (callers.append(threading.get_ident()), start(*a))
    )
    open_runtime(find_encoder(tiny), "openvino", "fp32")
    assert callers == [threading.get_ident()]


@pytest.mark.parametrize(("architecture", "readout"), [("resnet18", ""), ("resnet26", ""), ("resnet18", "@1,2,3")])
def test_equalising_changes_the_weights_but_not_the_features(tmp_path, architecture, readout):
    network = build_network(find_encoder(f"{encoder_folder(tmp_path, architecture=architecture)}{readout}"))
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.2, 1.5), module.bias.normal_(0, 0.2)
    weights, expected = network.model.layer2[1].conv2.weight.clone(), network(torch.from_numpy(TILES))
    equalise_channels(network, TILES)
    assert not torch.allclose(network.model.layer2[1].conv2.weight, weights)
    assert torch.allclose(network(torch.from_numpy(TILES)), expected, atol=1e-4)


WATCHED = """
import sys
import threading
reached = []
sys.addaudithook(lambda event, args: event in ("socket.connect", "socket.getaddrinfo") and refuse(args))
def refuse(args):
    reached.append(args)
    raise OSError("no network in this test")
import histograph
assert histograph.extract(sys.argv[1], out=sys.argv[2], encoder="resnet18").tiles == 2
print(reached, sys.modules["openvino_telemetry"], "torch" in sys.modules)
"""


def test_cached_weights_need_no_network_and_a_compiled_encoder_no_pytorch(tmp_path):
    pretrained("resnet18")
    slide = slide_file(tmp_path / "a.tiff")
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", WATCHED, slide, tmp_path / out], text=True) for out in "bc"
    )
    assert cold.startswith("[] None")
    assert warm.split() == ["[]", "None", str(torch.cuda.is_available())]
