"""One of two processes that train a tiny model and save it in pieces: two_ranks.py KIND FOLDER RANK."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def tiny_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(5, 5) for _ in range(3)), torch.nn.LayerNorm(5), torch.nn.Linear(5, 1)
    )
    model.register_buffer("table", torch.randn(3))
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def save_with_fsdp(folder, rank):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    model, mesh = tiny_model(), init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 5)).sum().backward()
    optimizer.step()
    grid, state = init_device_mesh("cpu", (1, 2)), model.state_dict()
    state["columns"] = distribute_tensor(torch.randn(4, 3), grid, [Replicate(), Shard(1)])
    state["copy"] = distribute_tensor(torch.randn(2), mesh, [Replicate()])
    (folder / "dtensors").mkdir(exist_ok=True)
    torch.save(state, folder / f"dtensors/model_world_size_2_rank_{rank}.pt")
    torch.save(optimizer.state_dict(), folder / f"dtensors/optim_world_size_2_rank_{rank}.pt")
    dcp.save(
        {key: each.clone() for key, each in state.items()},
        storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "pieces"), save_distributed=True),
    )
    whole = {key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in state.items()}
    if rank == 0:
        torch.save(whole, folder / "whole.pt")


def save_with_deepspeed(folder, rank):
    os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would be compiled first
    for stage in (1, 2, 3):
        model = tiny_model()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.Adam([{"params": [each for each in trained if each.ndim == axes]} for axes in (2, 1)])
        config = {"train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}}
        config["zero_optimization"] = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.randn(4, 5).bfloat16()).sum())
        engine.step()
        engine.save_checkpoint(folder / f"zero{stage}")
        dist.barrier()
        if rank == 0:
            torch.save(get_fp32_state_dict_from_zero_checkpoint(folder / f"zero{stage}"), folder / f"whole{stage}.pt")


if __name__ == "__main__":
    kind, folder, rank = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    {"fsdp": save_with_fsdp, "deepspeed": save_with_deepspeed}[kind](folder, rank)
    dist.barrier()
    dist.destroy_process_group()
