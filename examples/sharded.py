"""Learn a bandwidth from samples that no single process holds.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist

from torchparzen import distributed

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu"
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")

torch.manual_seed(dist.get_rank())
shard = torch.randn(5000, 2, device=device) + 3 * dist.get_rank()
fit = distributed.learn_bandwidth(shard)
score = distributed.log_density(shard.mean(0), shard, fit.bandwidth)
print(f"rank {dist.get_rank()}: {fit.bandwidth}, log density {score:.3f} at this shard's mean")
dist.destroy_process_group()
