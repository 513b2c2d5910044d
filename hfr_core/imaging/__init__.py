"""From an image file to an aligned face: decoding, detection, alignment and augmentation."""
