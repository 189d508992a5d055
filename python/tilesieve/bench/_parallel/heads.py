"""The heads of every case. They are apart from the cases, since the report must load without PyTorch."""

HEAD_SIZE = 128
HEADS_PER_KV_HEAD = 4
