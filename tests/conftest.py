from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cuda", "npu", "simulator"),
        help="where tests/device runs; `simulator` needs `vllm-accel simulate -- pytest ...`",
    )
    parser.addoption(
        "--engine-logs",
        type=Path,
        metavar="DIR",
        help="keep each engine's log in DIR, and write failures there as they happen",
    )
