"""Graph mode and torch.compile, on any device."""

import torch

from .cases import Batch, Case

PAGES = 400
STEPS = {
    "decode": [((1, 20), (1, 3)), ((1, 900), (1, 0)), ((1, 70),)],
    "paged": [((9, 9), (9, 30)), ((1, 700), (17, 17)), ((0, 5), (4, 40))],
}


def buffers(kind, device):
    ints = {"qo": 3, "kv": 3, "indices": PAGES, "last": 2}
    qo, kv, indices, last = (torch.zeros(size, dtype=torch.int32, device=device) for size in ints.values())
    mask = torch.zeros(2000, dtype=torch.uint8, device=device)
    return {
        "decode": {
            "paged_kv_indptr_buffer": kv,
            "paged_kv_indices_buffer": indices,
            "paged_kv_last_page_len_buffer": last,
        },
        "paged": {
            "qo_indptr_buf": qo,
            "paged_kv_indptr_buf": kv,
            "paged_kv_indices_buf": indices,
            "paged_kv_last_page_len_buf": last,
            "custom_mask_buf": mask,
        },
        "ragged": {"qo_indptr_buf": qo, "kv_indptr_buf": kv},
        "mla": {"qo_indptr": qo, "kv_indptr": kv, "kv_indices": indices, "kv_len_arr": last},
    }[kind]


def leaves(operands):
    return [leaf for each in operands for leaf in (each if isinstance(each, tuple) else [each])]


def replaying(case, device, backend, capture):
    """`capture` takes the first plan's run, and returns what repeats its launches."""
    steps = STEPS["decode" if case.kind == "decode" else "paged"]
    batches = [Batch(case.but(lengths=lengths, seed=seed), device, PAGES) for seed, lengths in enumerate(steps)]
    first = batches[0]
    wrapper = first.plan(
        first.wrapper(workspace=1 << 24, use_cuda_graph=True, backend=backend, **buffers(case.kind, device))
    )
    operands = first.operands()
    if case.kind == "ragged":
        operands = operands[0], *(x.new_zeros(800, *x.shape[1:]) for x in operands[1:])
    out, lse = wrapper.run(*operands, return_lse=True)
    replay = capture(wrapper, lambda: wrapper.run(*operands, out=out, lse=lse))
    for batch in [*batches[1:], Batch(first.case, device, PAGES)]:
        batch.plan(wrapper)
        for static, fresh in zip(leaves(operands), leaves(batch.operands()), strict=True):
            static[: len(fresh)] = fresh
        for stale in (wrapper._workspace, out, lse):
            stale.fill_(torch.nan)
        replay()
        batch.require(out[: len(batch.q)], lse[: len(batch.q)])
    return wrapper


def compiling(device, backend, compiler):
    """One graph serves every plan."""
    torch._dynamo.reset()
    case = Case("decode", STEPS["decode"][0], scales=(1.0, 0.5, 2.0))
    batches = [Batch(case.but(lengths=lengths), device, PAGES) for lengths in STEPS["decode"][:2]]
    wrapper = batches[0].wrapper(backend=backend)

    @torch.compile(backend=compiler, fullgraph=True)
    def layer(q, cache):
        out, lse = wrapper.run(q / 2 * 2, cache, k_scale=0.5, v_scale=2.0, return_lse=True)
        return -out, lse

    for batch, stance in zip(batches, ("default", "fail_on_recompile"), strict=True):
        batch.plan(wrapper)
        with torch.compiler.set_stance(stance):
            out, lse = layer(*batch.operands())
        batch.require(-out, lse)
