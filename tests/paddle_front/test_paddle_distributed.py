import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

from paddle_front.twins import paddle
from tilesieve.paddle._peers import Group, PaddlePeers

RANKS = 3


def test_three_ranks_over_gloo(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PADDLE_TRAINERS_NUM": str(RANKS),
        "PADDLE_MASTER": master,
        "PADDLE_CURRENT_ENDPOINT": master,
        "PADDLE_TRAINER_ENDPOINTS": ",".join([master] * RANKS),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    logs, ranks = [tmp_path / f"rank{rank}" for rank in range(RANKS)], []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                command = [sys.executable, Path(__file__).with_name("one_rank.py")]
                own = variables | {"PADDLE_TRAINER_ID": str(rank)}
                ranks.append(subprocess.Popen(command, env=own, stdout=output, stderr=output))
        deadline = time.monotonic() + 200
        while (
            None in (codes := [each.poll() for each in ranks])
            and not any(codes)
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
    finally:
        for each in ranks:
            each.kill()
            each.wait()
    assert codes == [0] * RANKS, "\n\n".join(log.read_text()[-2500:] for log in logs)


def test_other_back_ends_get_one_all_to_all():
    """The CPU package has no NCCL, so this goes only as far as Paddle's call of its back end."""
    back_end = mock.Mock(**{"name.return_value": "NCCL"})
    peers = PaddlePeers(Group(0, 5, [0, 1], back_end), "cpu")
    received, sent = paddle.empty([3, 2]), paddle.empty([4, 2])
    assert peers.start_exchange(received, sent, [1, 2], [0, 4]) is back_end.all_to_all_single.return_value
    into, source, *others = back_end.all_to_all_single.call_args.args
    assert into is received
    assert source is sent
    assert others == [[1, 2], [0, 4], False]
