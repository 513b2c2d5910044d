"""Print dlib's median milliseconds per photo on one core, as JSON: `python benchmarks/dlib_peer.py PHOTO...`.

It needs only dlib and Pillow. HFR_MODELS must contain dlib's recognition model and its 5-point shape predictor.
"""

import json
import os
import sys
import time
from pathlib import Path
from statistics import median

import dlib
import numpy as np
from PIL import Image, ImageOps


def main(*photos: str) -> None:
    models_directory, detector = Path(os.environ["HFR_MODELS"]), dlib.get_frontal_face_detector()
    shape_predictor = dlib.shape_predictor(str(models_directory / "shape_predictor_5_face_landmarks.dat"))
    network = dlib.face_recognition_model_v1(str(models_directory / "dlib_face_recognition_resnet_model_v1.dat"))
    total_ms, embedding_ms = [], []
    for photo in photos:
        start, image = time.perf_counter(), np.array(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))
        # Detection without upsampling is dlib's fastest mode. If it finds no face, the whole image is used.
        box = [*detector(image, 0), dlib.rectangle(0, 0, *image.shape[1::-1])][0]
        embedding_start = time.perf_counter()
        network.compute_face_descriptor(image, shape_predictor(image, box))
        total_ms.append(1000 * (time.perf_counter() - start))
        embedding_ms.append(1000 * (time.perf_counter() - embedding_start))
    print(json.dumps({"blas": dlib.DLIB_USE_BLAS, "total": median(total_ms), "embedding": median(embedding_ms)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
