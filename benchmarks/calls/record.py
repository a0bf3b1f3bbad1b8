"""Records what RapidOCR and piper ask of ONNX Runtime, for `ort-triton bench-programs`.

Run it with the Python of `make programs`, in the folder that has the models.
"""

import contextlib
import io
import random
import re
import textwrap
from functools import partial
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont
from piper import PiperVoice, SynthesisConfig
from rapidocr import ModelType, OCRVersion, RapidOCR

from ort_triton.models.bench.programs.recording import Recording

with contextlib.redirect_stdout(io.StringIO()) as zen:
    import this  # noqa: F401
SENTENCES = re.findall(r"[A-Z][^\n]*[.!]$", zen.getvalue(), re.M)
OCR_MODELS = {
    "Det": "ch_PP-OCRv4_det_infer.onnx",
    "Cls": "ch_ppocr_mobile_v2.0_cls_infer.onnx",
    "Rec": "ch_PP-OCRv4_rec_infer.onnx",
}


def page(seed):
    """Paragraphs, on a page whose size and type differ from the others'."""
    choose = random.Random(seed)
    width, size = choose.randrange(800, 1100), choose.randrange(22, 30)
    image = Image.new("RGB", (width, width * 13 // 10), "white")
    paragraphs = (" ".join(choose.sample(SENTENCES, choose.randint(2, 5))) for _ in range(6))
    text = "\n\n".join(textwrap.fill(each, 17 * width // (10 * size)) for each in paragraphs)
    font = ImageFont.load_default(size)
    ImageDraw.Draw(image).multiline_text((50, 50), text, "black", font, spacing=size // 2)
    return image


def reader():
    settings = {"EngineConfig.onnxruntime.use_cuda": True}
    for part, name in OCR_MODELS.items():
        settings[f"{part}.model_path"] = name
        settings[f"{part}.ocr_version"] = OCRVersion.PPOCRV4
        settings[f"{part}.model_type"] = ModelType.MOBILE
    return RapidOCR(params=settings)


def speaker():
    voice = PiperVoice.load("en_US-ljspeech-medium.onnx", use_cuda=True)
    speak = partial(voice.synthesize, syn_config=SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return lambda sentence: list(speak(sentence))


here = Path(__file__).parent
Recording.of("RapidOCR, a page", reader, map(page, range(12))).save(here / "rapidocr.json")
Recording.of("piper, a sentence", speaker, SENTENCES).save(here / "piper.json")
