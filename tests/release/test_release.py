"""What the first release wrote still loads. make.py shows how these files were made."""

import hashlib
import json

import numpy as np
import onnx
import pytest

from ort_triton import ep, rewrite_model
from ort_triton.bundles.folder import replacing_bundle
from ort_triton.ep.cuda.devices import device_at
from ort_triton.models.bench.serving.bundles import plain_host

from support.bundles import LIBRARY, RELEASE, copy_of, for_the_cpu, job, run_jobs
from support.graphs import assert_outputs_agree, run_reference
from support.sessions import custom_nodes, open_session

BUNDLE = RELEASE / "bundle"
MODEL = onnx.load(BUNDLE / "model.onnx")
MANIFEST = json.loads((BUNDLE / "manifest.json").read_text())
FEED = dict(np.load(RELEASE / "inputs.npz"))
EXPECTED = list(np.load(RELEASE / "outputs.npz").values())
# Not the manifest's: regenerating the files would rewrite those too.
HASHES = {
    "bundle/manifest.json": "16e418615bb84ce733dd54715a4e95f355b758b33030502096b8011c613c6303",
    "bundle/model.onnx": "66a90efa4b5d8d166d892e83c126e6503af5ff5ec456cd16dd552df0f4afddda",
    "bundle/plans.bin": "ffde72bcb5b49c84e724311074805b390d42d02592205b1ed6740c51fa078b63",
    "inputs.npz": "9849bf1d0eecd318b6e6c2d5434905878d79be1a0b7117a9c47e6e01aa37d270",
    "launches.txt": "f5baea9a65c121aa9107245937bd63569bc06d23b459ece07768d01c8b4a7ea5",
    "outputs.npz": "acf16481cfa5145b3c8ecbfecefe0cc26919e3b4bc01f3ea67bec2118009a077",
}


def test_the_files_are_as_they_were_written():
    found = {name: hashlib.sha256((RELEASE / name).read_bytes()).hexdigest() for name in HASHES}
    assert found == HASHES


def test_the_bodies_give_the_stored_results():
    assert_outputs_agree(run_reference(MODEL, FEED), EXPECTED)
    assert_outputs_agree(run_reference(rewrite_model(MODEL).model, FEED), EXPECTED)


def test_the_kernels_give_the_stored_results():
    with ep.record_nodes() as planned:
        assert_outputs_agree(open_session(MODEL).run(None, FEED), EXPECTED)
    assert len(planned) >= len(custom_nodes(MODEL))


def test_the_bundle_makes_the_stored_launches(tmp_path):
    [outcome] = run_jobs(job(copy_of(BUNDLE, tmp_path / "bundle", for_the_cpu), sizes=[2]))
    assert outcome["error"] is None
    assert outcome["launch"] == (RELEASE / "launches.txt").read_text().splitlines()
    assert any(" map" in launch for launch in outcome["launch"])


def test_the_manifest_still_marks_a_bundle_that_may_be_replaced(tmp_path):
    folder = copy_of(BUNDLE, tmp_path / "bundle")
    with replacing_bundle(folder) as draft:
        (draft / "new").touch()
    assert [path.name for path in folder.iterdir()] == ["new"]


@pytest.mark.gpu
def test_the_bundle_gives_the_stored_results(tmp_path):
    if device_at(0, False).capability != MANIFEST["gpu"]["capability"]:
        pytest.skip(f"needs a GPU like {MANIFEST['gpu']['name']}")
    folder = copy_of(BUNDLE, tmp_path / "bundle")
    with plain_host(folder / "model.onnx", folder / LIBRARY) as host:
        facts = host("run", RELEASE / "inputs.npz", tmp_path / "outputs.npz", {"use_tf32": 0})
    assert facts["launches"] >= len(custom_nodes(MODEL))
    assert_outputs_agree(list(np.load(tmp_path / "outputs.npz").values()), EXPECTED)
