import sys

import torch

from scripts.benchmark.cli import main

status = main()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
sys.exit(status)
