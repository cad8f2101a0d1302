"""The top-p sets that slime and miles record for each sample, as lists for each row of logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_xent import Support
from megatron_xent.frameworks._slime_responses import Responses

Lists = Sequence[Tensor | Sequence[int]]  # one for each sample
_UNRECORDED = -1


def nuclei(
    responses: Responses,
    ids: Lists,
    offsets: Lists,
    total_lengths: list[int],
    response_lengths: list[int],
    include_label: bool,
) -> Support:
    """An empty set leaves the label alone. A token beyond its sample's record is unrestricted."""
    # Each token's span among all the samples' ids. The last is for the rows without a label.
    spans = torch.full((sum(total_lengths) + 1, 2), _UNRECORDED)
    token_count = id_count = 0
    for own_ids, own_offsets, total, response in zip(
        ids, offsets, total_lengths, response_lengths, strict=True
    ):
        bounds = torch.as_tensor(own_offsets, dtype=torch.long, device="cpu")[: response + 1]
        recorded = spans[token_count + total - response :][: len(bounds[1:])]
        recorded[:, 0], recorded[:, 1] = id_count + bounds[:-1], bounds.diff()
        token_count, id_count = token_count + total, id_count + len(own_ids)

    # The head's rows are sequence first.
    labels, device = responses.labels.T.flatten(), responses.labels.device
    places = responses.places.view_as(responses.labels).T.flatten().masked_fill(labels < 0, -1)
    sampled = torch.cat([torch.as_tensor(own, dtype=torch.int32) for own in ids]).to(device)
    starts, sizes = spans.to(device)[places].unbind(1)
    starts = starts.where(sizes != 0, id_count + torch.arange(len(labels), device=device))
    sizes = sizes.masked_fill(sizes == 0, 1).masked_fill(sizes == _UNRECORDED, 0)

    row_offsets = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    shifts = (starts - row_offsets[:-1]).repeat_interleave(sizes)
    picked = torch.cat([sampled, labels.int()])[shifts + torch.arange(len(shifts), device=device)]
    return Support(picked, row_offsets, include_label=include_label)
