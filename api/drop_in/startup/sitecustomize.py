"""Any Python that a program starts runs this first, whatever its version and its packages."""

import os
import sys

_HERE = os.path.dirname(__file__)  # noqa: PTH120 (importing pathlib takes longer than all the rest)

sys.path[:] = [folder for folder in sys.path if folder != _HERE]
_this_module = sys.modules.pop(__name__)
try:
    __import__(__name__)  # The one that this hides. If there is none, `site` expects the error.
finally:
    try:
        from ort_triton.drop_in.installing import patch_onnxruntime
    except ImportError:
        pass
    else:
        patch_onnxruntime()
