"""A trainer and a generator take turns on a card that cannot hold both.

Each is a process that needs about 8 GiB. The trainer passes its weights to the generator in every
round. The job runs twice, first with room for both and no sleep, and the results must be the same.
"""

from multiprocessing.connection import Connection

import torch
import torch.multiprocessing as multiprocessing
from torch import nn

import vmpool

GIB = 2**30
WIDTH, LAYERS, BATCH, ROUNDS, TOKENS = 8192, 8, 64, 3, 4
CACHE = 6 * GIB
ROOM = 11 * GIB


def new_model() -> nn.Module:
    """It has 2 GiB of weights."""
    kinds = [(nn.Linear, WIDTH, WIDTH), (nn.LayerNorm, WIDTH)] * LAYERS
    return nn.Sequential(*(kind(*sizes, device="cuda") for kind, *sizes in kinds))


@torch.no_grad()
def generator(trainer: Connection, takes_turns: bool) -> None:
    def sleep() -> None:
        # The next round brings new weights and fills the cache again, so nothing needs keeping.
        for tag in ("weights", "cache") if takes_turns else ():
            vmpool.sleep(tag=tag, keep_contents=False)

    state = torch.zeros(BATCH, WIDTH, device="cuda")
    with vmpool.tag("weights"):
        model = new_model()
    with vmpool.tag("cache"):
        cache = torch.empty(CACHE // state.nbytes, BATCH, WIDTH, device="cuda")
        model(state)  # Libraries start outside the capture.
        with torch.cuda.graph(step := torch.cuda.CUDAGraph()):
            state.copy_(model(state))
    sleep()
    trainer.send("ready")

    for _ in range(ROUNDS):
        vmpool.wake(tag="weights")
        model.load_state_dict(trainer.recv())  # The trainer's tensors are dropped at once.
        torch.cuda.synchronize()
        trainer.send("copied")
        prompt = trainer.recv()
        vmpool.wake(tag="cache")
        state.copy_(torch.from_numpy(prompt))
        for token in range(TOKENS):
            step.replay()
            cache[token] = state
        sample = cache[:TOKENS].mean(0).cpu().numpy()
        sleep()
        trainer.send(sample)


def train(takes_turns: bool) -> list[float]:
    """Returns the loss of each round."""
    spawn = multiprocessing.get_context("spawn")
    partner, other_end = spawn.Pipe()
    process = spawn.Process(target=generator, args=(other_end, takes_turns), daemon=True)
    process.start()
    other_end.close()
    partner.recv()
    vmpool.trim()
    others = max(torch.cuda.mem_get_info()[0] - ROOM, 0) if takes_turns else 0
    _rest_of_card = torch.empty(others, dtype=torch.uint8, device="cuda")

    torch.manual_seed(0)
    with vmpool.tag("weights"):
        model = new_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5, fused=True)
    prompt = target = torch.randn(BATCH, WIDTH)
    losses = []
    for _ in range(ROUNDS):
        with vmpool.tag("optimizer"):
            loss = nn.functional.mse_loss(model(prompt.cuda()), target.cuda())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())

        if takes_turns:
            vmpool.sleep(tag="optimizer", keep_backup=True)
        partner.send(model.state_dict())
        partner.recv()
        if takes_turns:
            vmpool.sleep(tag="weights", keep_backup=True)
        partner.send(prompt.numpy())
        target = torch.from_numpy(partner.recv())
        vmpool.wake()
    process.join()
    return losses


if __name__ == "__main__":
    vmpool.install("torch")
    side_by_side, in_turns = train(takes_turns=False), train(takes_turns=True)
    print(f"side by side: {side_by_side}\nin turns:     {in_turns}")
    assert in_turns == side_by_side
