"""Attention that never holds the whole matrix of scores."""

import torch

from softops.reference import blocks


def attention(query, key, value, block=32):
    peak = query.new_full((*query.shape[:-1], 1), -torch.inf)
    total = torch.zeros_like(peak)
    output = query.new_zeros((*query.shape[:-1], value.shape[-1]))
    for part in blocks(key.shape[-2], block):
        scores = query @ key[..., part, :].mT / query.shape[-1] ** 0.5
        new_peak = torch.maximum(peak, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_peak).exp(), (peak - new_peak).exp()
        total = total * shrink + weights.sum(-1, keepdim=True)
        output = output * shrink + weights @ value[..., part, :]
        peak = new_peak
    return output / total
