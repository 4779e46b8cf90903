"""Sends CUDA tensors on a queue to a child, which changes them in place."""

import torch
import torch.multiprocessing as multiprocessing


def double_each(queue: "multiprocessing.Queue[torch.Tensor | None]") -> None:
    while (tensor := queue.get()) is not None:
        tensor.mul_(2)
        torch.cuda.synchronize()
        del tensor


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    child = context.Process(target=double_each, args=(queue,))
    child.start()
    tensors = [torch.ones(size << 22, device="cuda") for size in range(1, 13)]
    torch.cuda.synchronize()
    for tensor in [*tensors, None]:
        queue.put(tensor)
    child.join()
    print(f"result {child.exitcode} {[float(it.min()) for it in tensors]}\nseconds 0")
