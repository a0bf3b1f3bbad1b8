"""Makes the files beside this one, which later releases must still load. It needs no GPU.

Run it only for a release whose formats are not yet published: PYTHONPATH=tests python THIS_FILE
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np

import ort_triton

from support.bundles import LIBRARY, RELEASE, copy_of, for_the_cpu, job, run_jobs
from support.graphs import ints, parse_model, random_feed, run_reference

TEXT = """(float[N,8,6,6] image, float[N,8,32] tokens, float[N,24] x,
        float16[N,128,3,3] deep)
        => (scores, sharp, mixed, gated, joined, excited, stacked, boxed) {
    c = Conv<pads=[1,1,1,1]>(image, w, b)  r = Relu(c)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  sharp = Softmax(p)
    t = ConvTranspose<strides=[2,2]>(p, u)
    g = GlobalAveragePool(t)  f = Flatten(g)  scores = Gemm(f, v)

    n = LayerNormalization(tokens, gain, shift)  heads = Reshape(n, split)
    q = Transpose<perm=[0,2,1,3]>(heads)  k = Transpose<perm=[0,2,3,1]>(heads)
    s = MatMul(q, k)  scaled = Mul(s, quarter)  weights = Softmax<axis=-1>(scaled)
    mixed = MatMul(weights, q)

    one = Conv(r, left, b)  other = Conv(image, right)  joined = Add(one, other)
    weighed = Mul(r, g)  excited = Conv(weighed, left)

    wide = Resize(p, , twice)  stacked = Concat<axis=1>(wide, image)
    large = Resize(deep, , far)  many = Conv<strides=[2,1], pads=[1,1,1,1]>(large, narrow)
    boxed = GlobalAveragePool(many)

    e = Sigmoid(x)  gated = Mul(x, e)
}"""
WEIGHTS = {"w": (8, 8, 3, 3), "b": (8,), "u": (8, 8, 2, 2), "v": (8, 5), "gain": (32,)}
WEIGHTS |= {"left": (8, 8, 1, 1), "right": (8, 8, 1, 1), "twice": [1, 1, 2, 2]}
# Enough work for the copy engine, so that the plans hold tensor maps.
WEIGHTS["narrow"] = np.random.default_rng(0).normal(0, 0.03, (32, 128, 3, 3)).astype(np.float16)
WEIGHTS["far"] = [1, 1, 20, 20]

if __name__ == "__main__":
    model = parse_model(TEXT, **WEIGHTS, shift=(32,), split=ints(0, 8, 2, 16), quarter=0.25)
    feed = random_feed(model, N=2)
    names = [output.name for output in model.graph.output]
    np.savez(RELEASE / "inputs.npz", **feed)
    np.savez(RELEASE / "outputs.npz", **dict(zip(names, run_reference(model, feed), strict=True)))

    with tempfile.TemporaryDirectory() as scratch:
        # Line tables would put the sources' paths into the cubins.
        os.environ |= {"TRITON_DISABLE_LINE_INFO": "1", "ORT_TRITON_CACHE": scratch}
        bundle = Path(scratch, "bundle")
        ort_triton.compile_model(model, bundle, batches=[1, 2], gpu="h100")
        shutil.rmtree(RELEASE / "bundle", ignore_errors=True)
        shutil.copytree(bundle, RELEASE / "bundle", ignore=shutil.ignore_patterns(LIBRARY))
        [outcome] = run_jobs(job(copy_of(bundle, Path(scratch, "copy"), for_the_cpu), sizes=[2]))
    assert outcome["error"] is None, outcome["error"]
    (RELEASE / "launches.txt").write_text("\n".join(outcome["launch"]) + "\n")
