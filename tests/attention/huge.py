"""Scores so large that float32 has no bits left for the logarithm of a sum. The GPU tests use these too."""

import math

import torch

from ferrule import attention

from .cases import SINGLE, Batch

SCORES = (1e7, 3e8, 1e9, -1e9, 1e30)


def _with_keys(batch, keys):
    """Each query is a one followed by zeros, so a key's first element is its product with any of them."""
    batch.q.zero_()[..., 0] = 1
    batch.k.zero_()[..., 0] = keys[:, None]
    if batch.case.kind == "mla":  # whose keys are its values
        batch.k[..., 1:] = batch._random(*batch.k[..., 1:].shape)
    if batch.case.kind != "ragged":
        batch._fill_pages(None)
    return batch


def _run(batch, backend):
    workspace = 1 << (20 if batch.device == "cpu" else 27)
    return batch.run(batch.plan(batch.wrapper(backend=backend, workspace=workspace)))


def equal_scores(case, score, backend, device="cpu"):
    """Each row is the mean of the values that it sees. A cap is given as a share of the score."""
    product = 7  # not a power of 2, so that scaling it rounds
    case = case.but(sm_scale=abs(score) / product, cap=case.cap and case.cap * abs(score))
    batch = Batch(case, device)
    _with_keys(batch, torch.full((len(batch.k),), math.copysign(product, score), device=device))
    out, lse = _run(batch, backend)
    _, logs = batch.expected()
    batch.case = case.but(sm_scale=1.0, cap=None, positions="NONE")  # the same weights, from harmless scores
    batch.require(out, lse, (batch.expected()[0], logs))


def mixed_scores(case, backend, device="cpu"):
    """Huge scores of either sign come before and after ordinary ones, in one block, the next, or another split."""
    batch = Batch(case.but(sm_scale=1.23e5), device)
    for level in (-3e4, 3e4):
        keys = batch._random(len(batch.k)) * 1e-5
        keys[: len(keys) // 4] = -3e4
        keys[len(keys) // 2 :: 7] = level
        batch.require(*_run(_with_keys(batch, keys), backend))


def neighbouring_scores(case, backend, device="cpu"):
    """Scores of 1e7, 1e7 + 1 and 1e7 + 2 are exact in float32, and their weights are as 1, e and e squared."""
    batch = Batch(case.but(sm_scale=1.0, dtype=SINGLE), device)
    batch.require(*_run(_with_keys(batch, 1e7 + torch.arange(len(batch.k), device=device) % 3), backend))


def merging(score, backend, device="cpu"):
    """States with equal LSEs count equally, and one far below them not at all."""
    v = torch.randn(3, 11, 2, 8, generator=torch.Generator().manual_seed(0)).to(device)
    s = torch.full(v.shape[:3], score, device=device)
    s[:, 10] -= abs(score)
    right = v[:, :10].mean(1), s[:, 0] + math.log2(10)
    torch.testing.assert_close(attention.merge_states(v, s, backend=backend), right)
    pair, right = (v[:, 0], s[:, 0], v[:, 1], s[:, 1]), (v[:, :2].mean(1), s[:, 0] + 1)
    torch.testing.assert_close(attention.merge_state(*pair, backend=backend), right)
    attention.merge_state_in_place(*pair, backend=backend)
    torch.testing.assert_close(pair[:2], right)
