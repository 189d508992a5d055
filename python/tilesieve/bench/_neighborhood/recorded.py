"""Times from an earlier run on an H100, of peers that this benchmark does not run or runs again."""

CARD = "H100 80GB HBM3"
NATTEN_VERSION = "0.21.7.dev1"
SOFTWARE = "PyTorch 2.11, CUDA 13.0 and cuDNN 9.19"

# Milliseconds by case and phase: the whole call on the Hopper back end, with the best of all its tiles.
NATTEN = {
    "1d-32k": {"forward": 1.49, "backward": 6.45},
    "flux-na": {"forward": 17.5, "backward": 62.1},
    "flux-gna": {"forward": 9.34, "backward": 52.3},
    "hunyuan-na": {"forward": 75.3, "backward": 258},
    "hunyuan-gna": {"forward": 25.7, "backward": 143},
    "image-17": {"forward": 1.08, "backward": 3.30},
    "nat-7": {"forward": 0.810, "backward": 2.57},
    "dinat-7": {"forward": 0.816, "backward": 2.60},
}

CUDNN = {
    "card-full-8k": {"forward": 7.55, "backward": 20.64},
    "card-full-32k": {"forward": 29.24, "backward": 79.76},
}
