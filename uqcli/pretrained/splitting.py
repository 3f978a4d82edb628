"""A language model as a body, from tokens to hidden states, and a head, from those to logits.

Hidden states are about a hundredth of the size of the logits that they determine.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class SplitNetwork(NamedTuple):
    """`compute_logits(compute_states(...))` equals the logits of the whole network."""

    body: nn.Module
    output_name: str
    """The entry of the body's output that holds the states."""
    compute_logits: Callable[[Tensor], Tensor]
    """From (rows, width) to (rows, classes). It holds no reference to the body."""
    width: int

    def compute_states(self, token_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return the states, of shape (sequences, positions, width)."""
        output = self.body(input_ids=token_ids, attention_mask=attention_mask)
        return getattr(output, self.output_name)  # type: ignore[no-any-return]


class _IdentityBody(nn.Module):
    """Stands in for a body, and returns its `inputs_embeds` as the last hidden state."""

    def __init__(self, output_type: type) -> None:
        super().__init__()
        self._output_type = output_type

    @property
    def decoder(self) -> nn.Module:
        """OPT and its relatives call this part of their body directly."""
        return self

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return self._output_type(last_hidden_state=inputs_embeds)


def split_network(network: Any, token_ids: Tensor, *, is_causal: bool) -> SplitNetwork:
    """Split `network` if its parts reproduce its logits for the (1, positions) `token_ids`.

    The head is the network's own `forward` without its body, and so includes any scaling or
    capping of the logits. If the check fails, the whole network is the body.
    """
    expected = network(input_ids=token_ids).logits[0]
    whole = SplitNetwork(network, "logits", nn.Identity(), expected.shape[-1])
    if not is_causal:
        return whole
    with suppress(AttributeError, LookupError, TypeError, ValueError, RuntimeError):
        body = network.base_model
        output = body(input_ids=token_ids)
        head, states = copy.copy(network), output.last_hidden_state[0]
        head._modules = {
            name: _IdentityBody(type(output)) if module is body else module
            for name, module in network._modules.items()
        }

        def compute_logits(states: Tensor) -> Tensor:
            return head(inputs_embeds=states[None]).logits[0]  # type: ignore[no-any-return]

        if torch.allclose(compute_logits(states), expected, rtol=1e-5, atol=1e-6):
            return SplitNetwork(body, "last_hidden_state", compute_logits, states.shape[-1])
    return whole
