"""The peak memory of a training step on GPT-2 small, with an ordinary step and with `step_in_backward`."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import optdsl
import optdsl.optim
from optdsl.tools.timing import peak_bytes

TOKENS = 128


def main() -> None:
    model = GPT2LMHeadModel(GPT2Config())
    tokens = torch.randint(50257, (1, TOKENS))
    optimizer = optdsl.optim.Adafactor(model.parameters())
    optimizer.preinitialize()

    def train() -> None:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    print(f"parameters: {sum(param.nbytes for param in model.parameters()) / 1e6:.0f} MB; {TOKENS} tokens in a batch")
    print(f"peak beyond parameters and state, ordinary: {peak_bytes(train, 'cpu') / 1e6:.0f} MB")
    with optdsl.step_in_backward(optimizer):
        print(f"peak beyond parameters and state, in backward: {peak_bytes(train, 'cpu') / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
